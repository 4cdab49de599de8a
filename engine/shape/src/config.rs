//! Typed access to the keys of a `config.json`, with errors that name the key.

use std::cell::RefCell;
use std::collections::BTreeSet;

use rollgraph_error::{Error, Result};
use serde_json::Value;

/// Far above any real model's size, and low enough that no product of two overflows.
const SIZE_MAX: u64 = 1 << 26;
const LAYERS_MAX: usize = 4096;

/// A `config.json`, or an object within one. A null counts as a missing key.
#[derive(Clone, Copy)]
pub(crate) struct Config<'a>(pub(crate) &'a Value, &'a Reads);

/// The addresses of the values of a config that have been read.
#[derive(Default)]
pub(crate) struct Reads(RefCell<BTreeSet<*const Value>>);

impl<'a> Config<'a> {
    pub(crate) fn new(config: &'a Value, reads: &'a Reads) -> Self {
        Self(config, reads)
    }

    /// The keys of `object`, which is a part of the same config or stands in for one.
    pub(crate) fn within(self, object: &'a Value) -> Self {
        Self(object, self.1)
    }

    pub(crate) fn get(self, key: &str) -> Option<&'a Value> {
        let value = self.0.get(key)?;
        self.1.0.borrow_mut().insert(value);
        (!value.is_null()).then_some(value)
    }

    /// Says that `keys` have no effect on this model, so that they are not refused for being unread.
    pub(crate) fn ignore(self, keys: &[&str]) {
        for key in keys {
            self.get(key);
        }
    }

    pub(crate) fn was_read(self, value: &Value) -> bool {
        self.1.0.borrow().contains(&std::ptr::from_ref(value))
    }

    fn read<T>(
        self,
        key: &str,
        what: &str,
        parse: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.get(key).map(|value| parse(value).ok_or_else(|| self.malformed(key, what))).transpose()
    }

    pub(crate) fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.read(key, "a string", Value::as_str)
    }

    pub(crate) fn number(self, key: &str) -> Result<Option<f64>> {
        self.read(key, "a number, 0 or more", |value| {
            value.as_f64().filter(|number| *number >= 0.0)
        })
    }

    pub(crate) fn positive(self, key: &str) -> Result<Option<f64>> {
        self.read(key, "a number above 0", |value| value.as_f64().filter(|number| *number > 0.0))
    }

    pub(crate) fn flag(self, key: &str, default: bool) -> Result<bool> {
        Ok(self.read(key, "true or false", Value::as_bool)?.unwrap_or(default))
    }

    /// The object under `key`, which has no keys if there is none.
    pub(crate) fn section(self, key: &str) -> Self {
        self.within(self.get(key).unwrap_or(&Value::Null))
    }

    /// Whether `key` is there and null. transformers reads that as `None`, and a missing key as its default.
    pub(crate) fn is_null(self, key: &str) -> bool {
        self.0.get(key).is_some_and(Value::is_null)
    }

    pub(crate) fn size_or(self, key: &str, default: usize) -> Result<usize> {
        if self.get(key).is_some() { self.size(key) } else { Ok(default) }
    }

    pub(crate) fn size(self, key: &str) -> Result<usize> {
        let size =
            self.get(key).and_then(Value::as_u64).filter(|size| (1..=SIZE_MAX).contains(size));
        let what = format!("a whole number from 1 to {SIZE_MAX}");
        size.map(|size| size as usize).ok_or_else(|| self.malformed(key, &what))
    }

    /// A number of layers.
    pub(crate) fn layers(self, key: &str) -> Result<usize> {
        let layers = Some(self.size(key)?).filter(|layers| *layers <= LAYERS_MAX);
        layers.ok_or_else(|| self.malformed(key, &format!("at most {LAYERS_MAX}")))
    }

    /// Fails if `key` is set to a text that is not among `supported`.
    pub(crate) fn require(self, key: &str, supported: &[&str]) -> Result<()> {
        match self.text(key)? {
            Some(value) if !supported.contains(&value) => {
                Err(self.unsupported(key).hint(format!("supported: {}", supported.join(", "))))
            }
            _ => Ok(()),
        }
    }

    /// Fails if any of `keys` is set to something other than `false` or `{}`.
    pub(crate) fn refuse_if_set(self, keys: &[&str]) -> Result<()> {
        let is_set =
            |value: &Value| *value != false && value.as_object().is_none_or(|o| !o.is_empty());
        let set = keys.iter().find(|key| self.get(key).is_some_and(is_set));
        set.map_or(Ok(()), |key| Err(self.unsupported(key)))
    }

    pub(crate) fn unsupported(self, key: &str) -> Error {
        Error::input(format!("`{key}` = {} in config.json is not supported", self.0[key]))
    }

    pub(crate) fn malformed(self, key: &str, what: &str) -> Error {
        Error::input(format!("`{key}` in config.json is {}, but must be {what}", self.0[key]))
    }
}
