//! Label selectors and node selector terms.

use super::objects::{Labels, Node, items, text};
use serde_json::Value;

/// Whether a label selector takes in an object. An empty one takes in all, and a missing one none.
pub fn selects(selector: &Value, labels: &Labels) -> bool {
    let label = |key: &str| labels.get(key).map(String::as_str);
    let mut exact = selector["matchLabels"].as_object().into_iter().flatten();
    selector.is_object()
        && exact.all(|(key, value)| label(key) == Some(text(value)))
        && items(&selector["matchExpressions"]).all(|test| passes(label(text(&test["key"])), test))
}

/// Whether a node meets one of the `nodeSelectorTerms` of a requirement, if there is one.
pub fn allows(required: &Value, node: &Node) -> bool {
    let meets = |term: &Value| {
        selects(term, &node.metadata.labels)
            && items(&term["matchFields"]).all(|test| passes(Some(&node.metadata.name), test))
    };
    required["nodeSelectorTerms"].as_array().is_none_or(|terms| terms.iter().any(meets))
}

fn passes(value: Option<&str>, test: &Value) -> bool {
    let mut values = items(&test["values"]).map(Value::as_str);
    let number = |text: Option<&str>| text?.parse::<i64>().ok();
    let numbers = number(value).zip(number(test["values"][0].as_str()));
    match text(&test["operator"]) {
        "In" => values.any(|listed| listed == value),
        "NotIn" => values.all(|listed| listed != value),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers.is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers.is_some_and(|(value, bound)| value < bound),
        _ => false,
    }
}
