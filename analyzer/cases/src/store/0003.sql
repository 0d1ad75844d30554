-- One host's result in one run of the probe. `body` has all of it, as JSON.
CREATE TABLE probes (
    id AUTO_KEY,
    cluster TEXT NOT NULL,
    host TEXT NOT NULL,
    run TEXT NOT NULL,
    time_s DOUBLE PRECISION NOT NULL,
    body TEXT NOT NULL
);
CREATE INDEX probes_host ON probes (cluster, host);
CREATE INDEX probes_time ON probes (time_s);

-- As `parts` is for cases.
CREATE TABLE probe_parts (
    probe_id BIGINT NOT NULL REFERENCES probes ON DELETE CASCADE,
    part TEXT NOT NULL,
    PRIMARY KEY (probe_id, part)
);
CREATE INDEX probe_parts_part ON probe_parts (part);
