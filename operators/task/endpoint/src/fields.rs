//! Takes a request's parameters one by one, so that those which are left can be refused by name.

use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use crate::error::{ApiError, ApiResult};

/// The members of a JSON object that have not been taken yet. A null counts as absent.
pub(crate) struct Fields(Map<String, Value>);

impl Fields {
    pub(crate) fn new(mut members: Map<String, Value>) -> Self {
        members.retain(|_, value| !value.is_null());
        Self(members)
    }

    pub(crate) fn take(&mut self, name: &str) -> Option<Value> {
        self.0.shift_remove(name)
    }

    /// The parameter `name` as `read` gives it, which must succeed: it has to be `wanted`.
    pub(crate) fn read<T>(
        &mut self,
        name: &str,
        wanted: &str,
        read: impl FnOnce(Value) -> Option<T>,
    ) -> ApiResult<Option<T>> {
        let invalid = || ApiError::invalid(name, format_args!("must be {wanted}"));
        self.take(name).map(|value| read(value).ok_or_else(invalid)).transpose()
    }

    pub(crate) fn flag(&mut self, name: &str) -> ApiResult<Option<bool>> {
        self.read(name, "true or false", |value| value.as_bool())
    }

    pub(crate) fn text(&mut self, name: &str) -> ApiResult<Option<String>> {
        self.read(name, "a string", into_string)
    }

    pub(crate) fn object(&mut self, name: &str) -> ApiResult<Map<String, Value>> {
        Ok(self.read(name, "an object", into_object)?.unwrap_or_default())
    }

    pub(crate) fn number(
        &mut self,
        name: &str,
        range: RangeInclusive<f64>,
    ) -> ApiResult<Option<f32>> {
        let wanted = format!("a number from {} to {}", range.start(), range.end());
        self.read(name, &wanted, |value| Some(value.as_f64().filter(|x| range.contains(x))? as f32))
    }

    pub(crate) fn count(
        &mut self,
        name: &str,
        range: RangeInclusive<usize>,
    ) -> ApiResult<Option<usize>> {
        let wanted = match *range.end() {
            usize::MAX => format!("an integer of at least {}", range.start()),
            end => format!("an integer from {} to {end}", range.start()),
        };
        self.read(name, &wanted, |value| {
            usize::try_from(value.as_u64()?).ok().filter(|count| range.contains(count))
        })
    }

    /// Refuses the parameter `name` unless it has one of the `neutral` values, which ask for nothing.
    pub(crate) fn only(&mut self, name: &str, neutral: &[Value]) -> ApiResult<()> {
        let Some(value) = self.take(name) else { return Ok(()) };
        let is_equal = |other: &Value| {
            *other == value || value.is_number() && other.as_f64() == value.as_f64()
        };
        match neutral.iter().any(is_equal) {
            true => Ok(()),
            false => Err(ApiError::unsupported(name, format_args!(", except as {}", neutral[0]))),
        }
    }

    /// Refuses the first parameter that nothing has taken. Its name follows `prefix`.
    pub(crate) fn finish(self, prefix: &str) -> ApiResult<()> {
        match self.0.keys().next() {
            Some(name) => Err(ApiError::unsupported(&format!("{prefix}{name}"), "; leave it out")),
            None => Ok(()),
        }
    }
}

pub(crate) fn into_string(value: Value) -> Option<String> {
    if let Value::String(text) = value { Some(text) } else { None }
}

pub(crate) fn into_array(value: Value) -> Option<Vec<Value>> {
    if let Value::Array(items) = value { Some(items) } else { None }
}

pub(crate) fn into_object(value: Value) -> Option<Map<String, Value>> {
    if let Value::Object(members) = value { Some(members) } else { None }
}
