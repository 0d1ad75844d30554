-- A case is now kept as its state machine. The new names also stop an analyzer of an earlier release
-- that still runs on a shared store, which would misread the records.
ALTER TABLE cases RENAME COLUMN body TO record;
ALTER TABLE controls RENAME COLUMN body TO record;

-- Each job that a case has evidence from. `job` is the attempt's key, as JSON.
CREATE TABLE case_jobs (
    case_id BIGINT NOT NULL REFERENCES cases ON DELETE CASCADE,
    job TEXT NOT NULL,
    job_id TEXT NOT NULL,
    PRIMARY KEY (case_id, job)
);

-- Takes over from `snapshots`, which kept those of one job.
CREATE TABLE job_snapshots (
    case_id BIGINT NOT NULL REFERENCES cases ON DELETE CASCADE,
    job TEXT NOT NULL,
    field TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (case_id, job, field)
);
