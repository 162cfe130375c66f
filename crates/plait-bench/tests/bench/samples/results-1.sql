-- A half-finished run, as version 1 stored it. Never change this file.
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE cases (
    id       INTEGER PRIMARY KEY,
    identity TEXT NOT NULL UNIQUE,
    position INTEGER NOT NULL,
    test     TEXT NOT NULL,
    tool     TEXT NOT NULL,
    point    TEXT NOT NULL, -- a JSON object: each axis, and the setup
    state    TEXT NOT NULL DEFAULT 'waiting', -- waiting, done, failed or skipped
    reason   TEXT NOT NULL DEFAULT '',
    runs     INTEGER NOT NULL DEFAULT 0
) STRICT;
INSERT INTO "cases" VALUES(1,'["mine","mine",[["sh","-c","echo \"$GAIN/$0\" >> calls; test $0 != \"$FAILING\" && echo \"score $(($0 * GAIN))\"","{size}"],null,[{"better":"higher","name":"score","pattern":"score (\\d+)","unit":"points"}]],{"setup":"plain","size":"10"},{"GAIN":"1"},null,10000,null]',0,'mine','mine','{"size":"10","setup":"plain"}','done','',2);
INSERT INTO "cases" VALUES(2,'["mine","mine",[["sh","-c","echo \"$GAIN/$0\" >> calls; test $0 != \"$FAILING\" && echo \"score $(($0 * GAIN))\"","{size}"],null,[{"better":"higher","name":"score","pattern":"score (\\d+)","unit":"points"}]],{"setup":"card","size":"10"},{"GAIN":"3"},null,10000,null]',1,'mine','mine','{"size":"10","setup":"card"}','done','',2);
INSERT INTO "cases" VALUES(3,'["mine","mine",[["sh","-c","echo \"$GAIN/$0\" >> calls; test $0 != \"$FAILING\" && echo \"score $(($0 * GAIN))\"","{size}"],null,[{"better":"higher","name":"score","pattern":"score (\\d+)","unit":"points"}]],{"setup":"plain","size":"20"},{"GAIN":"1"},null,10000,null]',2,'mine','mine','{"size":"20","setup":"plain"}','waiting','',0);
INSERT INTO "cases" VALUES(4,'["mine","mine",[["sh","-c","echo \"$GAIN/$0\" >> calls; test $0 != \"$FAILING\" && echo \"score $(($0 * GAIN))\"","{size}"],null,[{"better":"higher","name":"score","pattern":"score (\\d+)","unit":"points"}]],{"setup":"card","size":"20"},{"GAIN":"3"},null,10000,null]',3,'mine','mine','{"size":"20","setup":"card"}','waiting','',0);
CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;
INSERT INTO "facts" VALUES('plan','"\nrepeat = 2\nwarmup = \"0s\"\nbaseline = \"plain\"\n[setup.plain]\nenv = { GAIN = 1 }\n[setup.card]\nenv = { GAIN = 3 }\n[[test]]\ntool = \"mine\"\nmatrix = { size = [10, 20] }\n[tool.mine]\ncommand = [\"sh\", \"-c\", ''echo \"$GAIN/$0\" >> calls; test $0 != \"$FAILING\" && echo \"score $(($0 * GAIN))\"'', \"{size}\"]\nmetrics = [{ name = \"score\", pattern = ''score (\\d+)'', unit = \"points\", better = \"higher\" }]\n"');
INSERT INTO "facts" VALUES('outline','{"title":"plan","about":"","tests":[{"name":"mine","tool":"mine","matrix":{"size":["10","20"],"setup":["plain","card"]},"baselines":{"setup":"plain"},"metrics":[{"name":"score","unit":"points","better":"higher"}],"leading":["score"],"repeat":2,"duration":{"secs":10,"nanos":0},"warmup":{"secs":0,"nanos":0}}],"figures":[]}');
INSERT INTO "facts" VALUES('overrides','{"repeat":null,"duration":null,"warmup":null,"provider":null}');
INSERT INTO "facts" VALUES('started','"2026-12-25T15:45:57Z"');
INSERT INTO "facts" VALUES('machines','[{"role":"machine","facts":{"CPU":"AMD EPYC (family 25, model 1)","Cores":"2, in a virtual machine","CPU features":"aes pclmulqdq vaes vpclmulqdq avx avx2 sha_ni adx","Memory":"23.5 GiB","Kernel":"Linux 7.3.0-fc-v793 on x86_64","System":"Debian GNU/Linux 12 (bookworm)","Crypto devices":"none","plait-bench":"0.1.0"}}]');
CREATE TABLE measurements (
    case_id INTEGER NOT NULL REFERENCES cases,
    run     INTEGER NOT NULL,
    metric  TEXT NOT NULL,
    value   REAL NOT NULL,
    PRIMARY KEY (case_id, run, metric)
) STRICT;
INSERT INTO "measurements" VALUES(1,1,'score',10.0);
INSERT INTO "measurements" VALUES(2,1,'score',30.0);
INSERT INTO "measurements" VALUES(2,2,'score',30.0);
INSERT INTO "measurements" VALUES(1,2,'score',10.0);
CREATE TABLE notes (
    case_id INTEGER NOT NULL REFERENCES cases,
    note    TEXT NOT NULL,
    PRIMARY KEY (case_id, note)
) STRICT;
CREATE TABLE timeline (
    case_id  INTEGER NOT NULL REFERENCES cases,
    run      INTEGER NOT NULL,
    quantity TEXT NOT NULL,
    line     TEXT NOT NULL,
    seconds  REAL NOT NULL,
    value    REAL NOT NULL
) STRICT;
CREATE INDEX timeline_by_case ON timeline (case_id, run);
COMMIT;
