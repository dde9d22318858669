CREATE TABLE documents (
    id TEXT PRIMARY KEY,
    kind TEXT NOT NULL,
    owner TEXT NOT NULL,
    status TEXT,
    body TEXT NOT NULL,
    envelope TEXT NOT NULL,
    stored_at BIGINT NOT NULL,
    CONSTRAINT status_suits_kind CHECK (CASE kind
        WHEN 'plan' THEN coalesce(status, '') IN ('compiled', 'tested', 'published', 'superseded', 'revoked')
        WHEN 'rule_version' THEN coalesce(status, '') IN ('published', 'retired')
        ELSE status IS NULL END)
);
CREATE INDEX documents_by_kind ON documents (kind, stored_at, id);
CREATE INDEX documents_by_owner ON documents (kind, owner, stored_at, id);

-- The life cycle. A document is stored with the status that follows ''.
CREATE TABLE transitions (
    kind TEXT NOT NULL,
    old_status TEXT NOT NULL,
    new_status TEXT NOT NULL,
    PRIMARY KEY (kind, old_status, new_status)
);
INSERT INTO transitions VALUES
    ('rule_version', '', 'published'),
    ('rule_version', 'published', 'retired'),
    ('plan', '', 'compiled'),
    ('plan', 'compiled', 'tested'),
    ('plan', 'tested', 'published'),
    ('plan', 'published', 'superseded'),
    ('plan', 'published', 'revoked'),
    ('plan', 'superseded', 'published'),
    ('plan', 'superseded', 'revoked'),
    ('plan', 'revoked', 'tested');

CREATE TABLE compiled_plans (
    deployment_id TEXT NOT NULL,
    rule TEXT NOT NULL,
    plan_id TEXT NOT NULL,
    PRIMARY KEY (deployment_id, rule)
);

CREATE TABLE tested_plans (
    plan_id TEXT PRIMARY KEY,
    evidence_id TEXT NOT NULL
);

-- The key settles a race between replicas: only one can issue the next number.
CREATE TABLE publications (
    deployment TEXT NOT NULL,
    number BIGINT NOT NULL,
    id TEXT NOT NULL,
    PRIMARY KEY (deployment, number)
);

CREATE TABLE audit_events (
    id TEXT PRIMARY KEY,
    at BIGINT NOT NULL,
    actor TEXT NOT NULL,
    action TEXT NOT NULL,
    subject TEXT NOT NULL,
    datasources TEXT NOT NULL,
    detail TEXT NOT NULL
);
CREATE INDEX audit_events_by_subject ON audit_events (subject, id);

CREATE TABLE runs (
    id TEXT PRIMARY KEY,
    deployment TEXT NOT NULL,
    rule TEXT NOT NULL,
    datasources TEXT NOT NULL,
    request_key TEXT NOT NULL,
    -- The request key, until the run is known to have had no effect and may be tried again.
    live_key TEXT UNIQUE,
    arguments TEXT NOT NULL,
    settled BIGINT NOT NULL,
    cancel_requested BIGINT NOT NULL,
    heartbeat_at BIGINT NOT NULL,
    report TEXT NOT NULL
);
CREATE INDEX runs_by_deployment ON runs (deployment, id);
CREATE INDEX runs_by_rule ON runs (deployment, rule, id);
CREATE INDEX unsettled_runs ON runs (heartbeat_at) WHERE settled = 0;
CREATE INDEX runs_by_request ON runs (request_key, id);
