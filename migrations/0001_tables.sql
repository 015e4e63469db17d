-- The tables are private to prefixlab. The views are what users query.

CREATE TABLE lab (
    only_row INTEGER PRIMARY KEY CHECK (only_row = 1),
    precision TEXT NOT NULL
);

CREATE TABLE revisions (
    id INTEGER PRIMARY KEY,
    sweep TEXT NOT NULL,
    number INTEGER NOT NULL,
    plan TEXT NOT NULL,
    source TEXT NOT NULL,
    priority INTEGER NOT NULL,
    submitted_at TEXT NOT NULL,
    UNIQUE (sweep, number)
);

-- The artifacts that a revision reads, its plan included.
CREATE TABLE uploads (
    revision INTEGER NOT NULL,
    digest TEXT NOT NULL,
    PRIMARY KEY (revision, digest)
) WITHOUT ROWID;

-- One computation, whichever sweeps ask for it. It has finished once `finished_by` names an attempt.
CREATE TABLE work (
    id INTEGER PRIMARY KEY,
    key TEXT NOT NULL UNIQUE,
    finished_by INTEGER,
    outputs TEXT,
    choice INTEGER,
    rows INTEGER,
    correct INTEGER,
    checkpoint TEXT,
    failure TEXT
);

-- A shard of a job in a revision's plan. `work` is set once its inputs exist.
CREATE TABLE nodes (
    revision INTEGER NOT NULL,
    node INTEGER NOT NULL,
    job TEXT NOT NULL,
    shard INTEGER NOT NULL,
    kind TEXT NOT NULL,
    cost REAL NOT NULL,
    work INTEGER,
    cancelled INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (revision, node)
) WITHOUT ROWID;
CREATE INDEX nodes_by_job ON nodes (revision, job);

-- What each answer of a choosing node adds to the cells that follow it.
CREATE TABLE options (
    revision INTEGER NOT NULL,
    node INTEGER NOT NULL,
    choice INTEGER NOT NULL,
    variant TEXT NOT NULL,
    settings TEXT NOT NULL,
    PRIMARY KEY (revision, node, choice)
) WITHOUT ROWID;

CREATE TABLE attempts (
    id INTEGER PRIMARY KEY,
    work INTEGER NOT NULL,
    revision INTEGER NOT NULL,
    node INTEGER NOT NULL,
    number INTEGER NOT NULL,
    state TEXT NOT NULL,
    worker TEXT NOT NULL,
    device TEXT NOT NULL,
    threads INTEGER NOT NULL,
    precision TEXT NOT NULL,
    started_at TEXT NOT NULL,
    queued_seconds REAL NOT NULL,
    load_seconds REAL,
    compute_seconds REAL,
    tokens INTEGER,
    peak_memory_bytes INTEGER,
    checkpointed INTEGER NOT NULL DEFAULT 0,
    cause TEXT
);
CREATE INDEX attempts_by_work ON attempts (work);

CREATE TABLE messages (
    id INTEGER PRIMARY KEY,
    attempt INTEGER NOT NULL,
    at TEXT NOT NULL DEFAULT (strftime('%Y-%m-%dT%H:%M:%fZ')),
    warning INTEGER NOT NULL,
    text TEXT NOT NULL
);
CREATE INDEX messages_by_attempt ON messages (attempt);

-- The columns from `rows` on are filled in when the last shard of the job finishes.
CREATE TABLE cells (
    id INTEGER PRIMARY KEY,
    revision INTEGER NOT NULL,
    job TEXT NOT NULL,
    role TEXT NOT NULL,
    model TEXT NOT NULL,
    task TEXT NOT NULL,
    seed INTEGER NOT NULL,
    prefix TEXT NOT NULL,
    attack TEXT NOT NULL,
    defence TEXT NOT NULL,
    variant TEXT NOT NULL,
    settings TEXT NOT NULL,
    threat TEXT NOT NULL,
    transferred INTEGER NOT NULL,
    reference TEXT NOT NULL,
    selection INTEGER,
    step_choice INTEGER,
    rows INTEGER,
    correct INTEGER,
    ci_low REAL,
    ci_high REAL,
    seconds REAL,
    UNIQUE (revision, job)
);

CREATE TABLE verdicts (
    work INTEGER NOT NULL,
    row INTEGER NOT NULL,
    label TEXT NOT NULL,
    predicted TEXT NOT NULL,
    confidence REAL,
    clean_text TEXT NOT NULL,
    text TEXT,
    trigger_text TEXT,
    status TEXT,
    queries INTEGER,
    edits TEXT NOT NULL,
    cut INTEGER NOT NULL
);
CREATE INDEX verdicts_by_work ON verdicts (work);

CREATE TABLE class_triggers (
    work INTEGER NOT NULL,
    label TEXT NOT NULL,
    ids TEXT NOT NULL,
    text TEXT NOT NULL
);
CREATE INDEX class_triggers_by_work ON class_triggers (work);

CREATE TABLE planned_trainings (
    revision INTEGER NOT NULL,
    training INTEGER NOT NULL,
    node INTEGER NOT NULL,
    member INTEGER NOT NULL,
    model TEXT NOT NULL,
    task TEXT NOT NULL,
    seed INTEGER NOT NULL,
    prefix TEXT NOT NULL,
    variant TEXT NOT NULL,
    settings TEXT NOT NULL,
    baseline INTEGER,
    timers TEXT NOT NULL,
    PRIMARY KEY (revision, training)
);

CREATE TABLE training_records (
    work INTEGER NOT NULL,
    member INTEGER NOT NULL,
    steps INTEGER NOT NULL,
    steps_per_epoch INTEGER NOT NULL,
    seconds REAL NOT NULL,
    shared INTEGER NOT NULL,
    trainable_parameters INTEGER NOT NULL,
    dev_accuracy REAL,
    prefix TEXT,
    curve TEXT NOT NULL,
    peak_memory_bytes INTEGER NOT NULL,
    PRIMARY KEY (work, member)
);
