-- A tunnel run with no `ends`, as version 1 stored it. Never change this file.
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
INSERT INTO "cases" VALUES(1,'["tunnel","tunnel",null,{"setup":"default","vpn":"none"},{},null,1000,null]',0,'tunnel','tunnel','{"vpn":"none","setup":"default"}','done','',1);
CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;
INSERT INTO "facts" VALUES('plan','"repeat = 1\nduration = ''1s''\nwarmup = ''0s''\n[[test]]\ntool = ''tunnel''\nmatrix = { vpn = ''none'' }"');
INSERT INTO "facts" VALUES('outline','{"title":"plan","about":"","tests":[{"name":"tunnel","tool":"tunnel","matrix":{"vpn":["none"],"setup":["default"]},"baselines":{},"metrics":[{"name":"packets_per_s","unit":"/s","better":"higher"},{"name":"throughput","unit":"bit/s","better":"higher"},{"name":"added_delay_p95","unit":"ms","better":"lower"},{"name":"latency_p50","unit":"ms","better":"lower"},{"name":"latency_p95","unit":"ms","better":"lower"},{"name":"latency_p99","unit":"ms","better":"lower"},{"name":"probe_loss","unit":"%","better":"lower"},{"name":"cpu","unit":"%","better":"neither"},{"name":"memory","unit":"B","better":"lower"}],"leading":[],"repeat":1,"duration":{"secs":1,"nanos":0},"warmup":{"secs":0,"nanos":0}}],"figures":[]}');
INSERT INTO "facts" VALUES('overrides','{"repeat":null,"duration":null,"warmup":null,"provider":null}');
INSERT INTO "facts" VALUES('started','"2026-12-29T10:29:40Z"');
INSERT INTO "facts" VALUES('machines','[{"role":"machine","facts":{"CPU":"AMD EPYC (family 25, model 1)","Cores":"2, in a virtual machine","CPU features":"aes pclmulqdq vaes vpclmulqdq avx avx2 sha_ni adx","Memory":"23.5 GiB","Kernel":"Linux 7.3.0-fc-v793 on x86_64","System":"Debian GNU/Linux 12 (bookworm)","Crypto devices":"none","Offloads":"veth between namespaces: checksums on, TSO on, GSO on, UDP GSO on, GRO off, TLS off","plait-bench":"0.1.0","iperf3":"iperf 3.12 (cJSON 1.7.15)"}}]');
CREATE TABLE measurements (
    case_id INTEGER NOT NULL REFERENCES cases,
    run     INTEGER NOT NULL,
    metric  TEXT NOT NULL,
    value   REAL NOT NULL,
    PRIMARY KEY (case_id, run, metric)
) STRICT;
INSERT INTO "measurements" VALUES(1,1,'throughput',2.51340787775070381173e+10);
INSERT INTO "measurements" VALUES(1,1,'added_delay_p95',5.42410000000000114273e-02);
INSERT INTO "measurements" VALUES(1,1,'latency_p50',0.100609);
INSERT INTO "measurements" VALUES(1,1,'latency_p95',0.166391);
INSERT INTO "measurements" VALUES(1,1,'latency_p99',0.296605);
INSERT INTO "measurements" VALUES(1,1,'probe_loss',0.0);
CREATE TABLE notes (
    case_id INTEGER NOT NULL REFERENCES cases,
    note    TEXT NOT NULL,
    PRIMARY KEY (case_id, note)
) STRICT;
INSERT INTO "notes" VALUES(1,'the client was the bottleneck, so the server can do more than this');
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
