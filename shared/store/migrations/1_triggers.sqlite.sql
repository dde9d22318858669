CREATE TRIGGER first_status BEFORE INSERT ON documents
WHEN new.status IS NOT NULL AND NOT EXISTS (
    SELECT 1 FROM transitions WHERE kind = new.kind AND old_status = '' AND new_status = new.status)
BEGIN SELECT RAISE(ABORT, 'the life cycle has no such move'); END;

CREATE TRIGGER next_status BEFORE UPDATE OF status ON documents
WHEN new.status <> old.status AND NOT EXISTS (
    SELECT 1 FROM transitions WHERE kind = new.kind AND old_status = old.status AND new_status = new.status)
BEGIN SELECT RAISE(ABORT, 'the life cycle has no such move'); END;

CREATE TRIGGER audit_events_no_update BEFORE UPDATE ON audit_events
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;

CREATE TRIGGER audit_events_no_delete BEFORE DELETE ON audit_events
BEGIN SELECT RAISE(ABORT, 'the audit log is append-only'); END;
