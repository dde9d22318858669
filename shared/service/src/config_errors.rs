//! Errors in the configuration file. They never quote a value, which may be a secret.

use rulebound_core::names::find_closest_name;

/// Describes a key of the wrong name, type or value, without the value.
pub(super) fn describe_config_error(error: &toml::de::Error) -> String {
    let (message, full_text) = (error.message(), error.to_string());
    let is_key = |text: &str| text.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c));
    let key = full_text.strip_prefix(message).and_then(|suffix| suffix.trim().strip_prefix("in `")?.strip_suffix('`'));
    let location = key.filter(|key| is_key(key)).map_or(String::new(), |key| format!(" in `{key}`"));
    if let Some((actual, expected)) = message.rsplit_once(", expected ") {
        // As in "invalid type: string \"…\"" and "unknown variant `…`".
        let (problem, quoted) = actual.split_once(['`', '"']).unwrap_or((actual, ""));
        let (problem, value) = (problem.trim_end(), quoted.trim_end_matches('`'));
        let similar =
            find_closest_name(value, expected.split('`').skip(1).step_by(2)).filter(|_| problem.starts_with("unknown"));
        let hint = similar.map_or(String::new(), |similar| format!("; did you mean `{similar}`?"));
        let name = if problem == "unknown field" && is_key(value) { format!(" `{value}`") } else { String::new() };
        if problem.starts_with("invalid") || problem.starts_with("unknown") {
            return format!("{problem}{name}, expected {expected}{location}{hint}");
        }
    }
    // The errors of names and durations start with the value.
    match message.rsplit_once(" is not ").filter(|_| message.starts_with(['`', '"'])) {
        Some((_, expected)) => format!("the value is not {expected}{location}"),
        None => format!("{message}{location}"),
    }
}
