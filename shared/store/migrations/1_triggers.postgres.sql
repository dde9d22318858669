CREATE FUNCTION check_status() RETURNS trigger LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
BEGIN
    IF new.status IS DISTINCT FROM old.status AND NOT EXISTS (
        SELECT 1 FROM transitions
        WHERE kind = new.kind AND old_status = coalesce(old.status, '') AND new_status = new.status)
    THEN
        RAISE EXCEPTION 'the life cycle has no such move';
    END IF;
    RETURN new;
END $$;

CREATE TRIGGER life_cycle BEFORE INSERT OR UPDATE OF status ON documents
FOR EACH ROW EXECUTE FUNCTION check_status();

CREATE FUNCTION refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION 'the audit log is append-only';
END $$;

CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON audit_events
FOR EACH STATEMENT EXECUTE FUNCTION refuse_change();
