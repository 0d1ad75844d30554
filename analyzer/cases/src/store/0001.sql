-- Every writer of cases first updates this table's one row, so that writers take turns.
CREATE TABLE controls (turn BIGINT NOT NULL, body TEXT NOT NULL);
INSERT INTO controls VALUES (0, '{}');

-- `body` is the case as JSON. The other columns are derived from it, but for `evidence`.
CREATE TABLE cases (
    id BIGINT PRIMARY KEY,
    cluster TEXT NOT NULL,
    host TEXT NOT NULL,
    job_id TEXT NOT NULL,
    state TEXT NOT NULL,
    is_open BIGINT NOT NULL,
    report TEXT NOT NULL,
    cordoned BIGINT NOT NULL,
    stuck BIGINT NOT NULL,
    changed_s DOUBLE PRECISION NOT NULL,
    due_s DOUBLE PRECISION NOT NULL,
    needed_until_s DOUBLE PRECISION NOT NULL,
    evidence TEXT NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX cases_needed ON cases (needed_until_s);
CREATE INDEX cases_due ON cases (due_s);

CREATE TABLE events (id AUTO_KEY, case_id BIGINT NOT NULL REFERENCES cases ON DELETE CASCADE, body TEXT NOT NULL);
CREATE INDEX events_case ON events (case_id);

-- GPU UUIDs and physical hosts.
CREATE TABLE parts (
    case_id BIGINT NOT NULL REFERENCES cases ON DELETE CASCADE,
    part TEXT NOT NULL,
    PRIMARY KEY (case_id, part)
);
CREATE INDEX parts_part ON parts (part);

CREATE TABLE snapshots (
    case_id BIGINT NOT NULL REFERENCES cases ON DELETE CASCADE,
    field TEXT NOT NULL,
    body TEXT NOT NULL,
    PRIMARY KEY (case_id, field)
);

CREATE TABLE evidence (name TEXT PRIMARY KEY, body TEXT NOT NULL);

CREATE TABLE rosters (cluster TEXT NOT NULL, job TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (cluster, job));

-- What counts towards the daily cap.
CREATE TABLE sent (request_id TEXT PRIMARY KEY, sent_s DOUBLE PRECISION NOT NULL);

CREATE TABLE leases (
    cluster TEXT PRIMARY KEY,
    holder TEXT NOT NULL,
    firm BIGINT NOT NULL,
    until_s DOUBLE PRECISION NOT NULL
);

CREATE TABLE log (
    id AUTO_KEY,
    time_s DOUBLE PRECISION NOT NULL,
    kind TEXT NOT NULL,
    cluster TEXT NOT NULL,
    job_id TEXT NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX log_time ON log (time_s);
CREATE INDEX log_job ON log (job_id);

CREATE TABLE log_hosts (entry BIGINT NOT NULL REFERENCES log ON DELETE CASCADE, host TEXT NOT NULL, instance_id TEXT NOT NULL);
CREATE INDEX log_hosts_entry ON log_hosts (entry);
CREATE INDEX log_hosts_host ON log_hosts (host);
CREATE INDEX log_hosts_instance ON log_hosts (instance_id);
