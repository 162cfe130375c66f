-- Version 1, kept in user_version.

-- `value` is JSON. The keys are plan, outline, overrides, started and machines.
CREATE TABLE facts (key TEXT PRIMARY KEY, value TEXT NOT NULL) STRICT;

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

CREATE TABLE measurements (
    case_id INTEGER NOT NULL REFERENCES cases,
    run     INTEGER NOT NULL,
    metric  TEXT NOT NULL,
    value   REAL NOT NULL,
    PRIMARY KEY (case_id, run, metric)
) STRICT;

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

PRAGMA user_version = 1;
