//! One entry in a list of attacks or defences. The sweep's reader and its schema both go by those lists.

use super::schema::Properties;
use super::source::Keys;
use anyhow::Result;

pub(super) struct Listed<T> {
    /// The value of `method`.
    pub name: &'static str,
    /// The groups of keys that it takes.
    pub keys: fn() -> Vec<Properties>,
    pub read: fn(Keys) -> Result<T>,
}

impl<T> Listed<T> {
    /// The entry that the table `name` asks for.
    pub fn find<'a>(list: &'a [Listed<T>], name: &str, keys: &mut Keys) -> Result<&'a Listed<T>> {
        let method = keys.method(name, &list.iter().map(|entry| entry.name).collect::<Vec<_>>())?;
        Ok(list.iter().find(|entry| entry.name == method).expect("the name is from this list"))
    }
}
