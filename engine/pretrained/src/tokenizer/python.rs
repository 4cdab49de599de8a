//! The parts of Python that chat templates rely on.

use minijinja::value::Kwargs;
use minijinja::{Environment, Error, ErrorKind, Value};
use serde_json::Value as Json;

pub(super) fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    // minijinja lets `none` be iterated, and templates use this test to see if there are tools.
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    // In UTC, so that machines in different zones write the same prompt.
    environment.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, jiff::Timestamp::now()).map_err(invalid)
    });
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}

/// `json.dumps`, whose spacing differs from Jinja's own filter, and which does not escape HTML.
fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let mut json = serde_json::to_value(value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let indent = options.get::<Option<usize>>("indent")?;
    let (comma, colon) = match options.get::<Option<Vec<String>>>("separators")?.as_deref() {
        Some([comma, colon]) => (comma.clone(), colon.clone()),
        Some(_) => return Err(invalid("`separators` takes two strings")),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let text = Layout { indent, comma, colon }.dump(&json, 0);
    let is_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    let escape = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x7f) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    Ok(if is_ascii { text.encode_utf16().map(escape).collect() } else { text })
}

struct Layout {
    indent: Option<usize>,
    comma: String,
    colon: String,
}

impl Layout {
    fn dump(&self, json: &Json, depth: usize) -> String {
        let field = |(key, value): (&String, &Json)| {
            format!("{}{}{}", Json::from(key.as_str()), self.colon, self.dump(value, depth + 1))
        };
        let (open, items, close): (_, Vec<String>, _) = match json {
            Json::Array(items) => {
                ('[', items.iter().map(|i| self.dump(i, depth + 1)).collect(), ']')
            }
            Json::Object(fields) => ('{', fields.iter().map(field).collect(), '}'),
            Json::Number(number) if number.is_f64() => {
                return float(number.as_f64().unwrap_or(0.0));
            }
            scalar => return scalar.to_string(),
        };
        let line = |depth: usize| match self.indent {
            Some(indent) if !items.is_empty() => format!("\n{}", " ".repeat(indent * depth)),
            _ => String::new(),
        };
        let items = items.join(&format!("{}{}", self.comma, line(depth + 1)));
        format!("{open}{}{items}{}{close}", line(depth + 1), line(depth))
    }
}

/// Python turns to exponents where Rust's `Debug` does, but writes a sign and two digits.
fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text.split_once('e').map(|(digits, power)| (digits, power.parse::<i32>())) {
        Some((digits, Ok(power))) => format!("{digits}e{power:+03}"),
        _ => text,
    }
}
