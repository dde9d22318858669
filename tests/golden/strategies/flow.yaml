flow: strategies
datasets:
  events: {columns: {id: integer, day: date, at: timestamp}}
  appended: {key: [id], columns: {id: integer, day: date}}
  replaced: {key: [id], columns: {id: integer, day: date}}
  partitioned: {columns: {id: integer, day: date}}
  windowed: {key: [day], columns: {day: date, event_count: bigint}}
  latest: {key: [id], columns: {id: bigint, at: timestamp}}
rules:
  append: {from: events, into: appended, write: deduplication_key}
  replace: {from: events, into: replaced, write: replace}
  partitions: {from: events, into: partitioned, write: partition_replace, partition: {by: [day]}}
  window:
    from: events
    into: windowed
    write: partition_replace
    partition: {column: day, from: since, to: until}
    parameters: {since: date, until: date}
    steps:
      - {assert: id > 0, on_failure: quarantine}
      - aggregate: {by: [day], measures: {event_count: count(*)}}
  incremental:
    from: events
    into: latest
    incremental: {cursor: at}
    on_misfit: quarantine
    steps:
      - cast: {column: id, to: bigint}
      - deduplicate: {by: [id], order_by: [at desc]}
