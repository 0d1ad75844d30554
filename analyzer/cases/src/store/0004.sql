-- Every writer of history first updates this table's one row, so that they take turns.
CREATE TABLE history_turn (turn BIGINT NOT NULL);
INSERT INTO history_turn VALUES (0);

-- When a cluster's agents were last heard.
CREATE TABLE clusters (cluster TEXT PRIMARY KEY, heard_s DOUBLE PRECISION NOT NULL, host_count BIGINT NOT NULL);

-- Hardware, under its latest name. `search` has all of its names and ids in lower case, and
-- `slow_gpus` its findings, which are out of date while `is_due`.
CREATE TABLE machines (
    id AUTO_KEY,
    cluster TEXT NOT NULL,
    host TEXT NOT NULL,
    seen_s DOUBLE PRECISION NOT NULL,
    is_due BIGINT NOT NULL,
    search TEXT NOT NULL,
    slow_gpus TEXT NOT NULL,
    record TEXT NOT NULL
);
CREATE INDEX machines_due ON machines (is_due);

-- As `parts` is for cases. A machine's names are among them, each as JSON with its cluster.
CREATE TABLE machine_parts (
    part TEXT NOT NULL,
    machine BIGINT NOT NULL REFERENCES machines ON DELETE CASCADE,
    PRIMARY KEY (part, machine)
);
CREATE INDEX machine_parts_machine ON machine_parts (machine);

-- One attempt of one job. Ids are reused, so several may have the same key. All columns but the key
-- are derived from its life. `rerun` is how it compares with earlier runs. That and `work` are empty,
-- and `step_bytes` 0, where they are not known.
CREATE TABLE runs (
    id AUTO_KEY,
    cluster TEXT NOT NULL,
    job_id TEXT NOT NULL,
    attempt BIGINT NOT NULL,
    search TEXT NOT NULL,
    start_s DOUBLE PRECISION NOT NULL,
    end_s DOUBLE PRECISION NOT NULL,
    gpu_count DOUBLE PRECISION NOT NULL,
    rerun TEXT NOT NULL,
    work TEXT NOT NULL,
    step_bytes DOUBLE PRECISION NOT NULL,
    pace TEXT NOT NULL
);
CREATE INDEX runs_key ON runs (job_id, cluster, attempt);
CREATE INDEX runs_end ON runs (end_s, start_s, gpu_count, cluster);
CREATE INDEX runs_work ON runs (work, id);
CREATE INDEX runs_rerun ON runs (rerun, end_s);

-- Each `body` is JSON in a zstd frame.
CREATE TABLE lives (run BIGINT PRIMARY KEY REFERENCES runs ON DELETE CASCADE, body BYTEA NOT NULL);
CREATE TABLE run_rosters (run BIGINT PRIMARY KEY REFERENCES runs ON DELETE CASCADE, body BYTEA NOT NULL);
CREATE TABLE views (
    run BIGINT NOT NULL REFERENCES runs ON DELETE CASCADE,
    number BIGINT NOT NULL,
    time_s DOUBLE PRECISION NOT NULL,
    size DOUBLE PRECISION NOT NULL,
    body BYTEA NOT NULL,
    PRIMARY KEY (run, number)
);
CREATE INDEX views_time ON views (time_s, size);

-- One machine's part in one run, derived from that run's roster.
CREATE TABLE stints (
    run BIGINT NOT NULL REFERENCES runs ON DELETE CASCADE,
    machine BIGINT NOT NULL REFERENCES machines,
    body TEXT NOT NULL,
    PRIMARY KEY (run, machine)
);
CREATE INDEX stints_machine ON stints (machine, run);

-- GPU-seconds that were counted in one hour, by cause or as `won_back`. `machine` is a suspect, or 0.
CREATE TABLE losses (
    run BIGINT NOT NULL REFERENCES runs ON DELETE CASCADE,
    hour BIGINT NOT NULL,
    cause TEXT NOT NULL,
    machine BIGINT NOT NULL,
    cluster TEXT NOT NULL,
    start_s DOUBLE PRECISION NOT NULL,
    end_s DOUBLE PRECISION NOT NULL,
    gpu_s DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (run, hour, cause, machine)
);
CREATE INDEX losses_hour ON losses (hour);
CREATE INDEX losses_machine ON losses (machine) WHERE machine > 0;

-- The sums of all losses that there have ever been, for the counters.
CREATE TABLE loss_totals (
    cluster TEXT NOT NULL,
    cause TEXT NOT NULL,
    gpu_s DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (cluster, cause)
);

-- A job that was moved off its suspects. Until it has been measured, `to_attempt` is -1. `speedup` is
-- 0 unless it is faster beyond doubt.
CREATE TABLE moves (
    job_id TEXT NOT NULL,
    cluster TEXT NOT NULL,
    attempt BIGINT NOT NULL,
    started_s DOUBLE PRECISION NOT NULL,
    case_id BIGINT NOT NULL,
    by_hand BIGINT NOT NULL,
    to_job_id TEXT NOT NULL,
    to_attempt BIGINT NOT NULL,
    speedup DOUBLE PRECISION NOT NULL,
    PRIMARY KEY (job_id, cluster, attempt, started_s)
);
CREATE INDEX moves_to ON moves (to_job_id);

-- What people have been told, or are still to be. `due_s` is when to send it, or far off once sent.
CREATE TABLE notices (
    subject TEXT PRIMARY KEY,
    seen_s DOUBLE PRECISION NOT NULL,
    due_s DOUBLE PRECISION NOT NULL,
    line TEXT NOT NULL
);
CREATE INDEX notices_due ON notices (due_s);
