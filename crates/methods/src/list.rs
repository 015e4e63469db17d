//! Turns a list of methods into the one type that can hold any of them.

/// A type that stands in a list.
pub trait Listed {
    const NAME: &str;
}

/// An enum that serialises as its member, with the member's name under `tag`, and that derefs to the list's trait.
macro_rules! list {
    ($any:ident: $trait:ident, tag = $tag:literal; $($(#[$cfg:meta])* $name:literal => $module:ident::$item:ident,)*) => {
        #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
        #[serde(tag = $tag)]
        pub enum $any {
            $($(#[$cfg])* #[serde(rename = $name)] $item(Box<$module::$item>),)*
        }

        impl std::ops::Deref for $any {
            type Target = dyn $trait;

            fn deref(&self) -> &Self::Target {
                match self { $($(#[$cfg])* $any::$item(it) => &**it,)* }
            }
        }

        impl std::ops::DerefMut for $any {
            fn deref_mut(&mut self) -> &mut Self::Target {
                match self { $($(#[$cfg])* $any::$item(it) => &mut **it,)* }
            }
        }

        $($(#[$cfg])* impl $crate::list::Listed for $module::$item {
            const NAME: &str = $name;
        }

        $(#[$cfg])* impl From<$module::$item> for $any {
            fn from(it: $module::$item) -> $any {
                $any::$item(it.into())
            }
        })*
    };
}

/// The same for methods that a sweep file names. It also declares their modules.
macro_rules! methods {
    ($any:ident: $trait:ident; $($(#[$cfg:meta])* $name:literal => $module:ident::$item:ident,)*) => {
        $($(#[$cfg])* pub mod $module;)*
        list!($any: $trait, tag = "method"; $($(#[$cfg])* $name => $module::$item,)*);

        impl $any {
            pub const METHODS: &[$crate::list::Method<$any>] = &[$($(#[$cfg])* $crate::list::Method {
                name: $name,
                keys: <$module::$item as $trait>::keys,
                read: |keys| <$module::$item as $trait>::read(keys).map($any::from),
            },)*];
        }
    };
}

/// One entry of a list. A sweep's reader and its schema both go by these.
pub struct Method<T> {
    pub name: &'static str,
    /// `None` for one that only other methods use.
    pub keys: fn() -> Option<crate::keys::Properties>,
    pub read: fn(crate::keys::Keys) -> anyhow::Result<T>,
}

impl<T> Method<T> {
    /// The entry that the table `name` asks for.
    pub fn find<'a>(list: &'a [Method<T>], name: &str, keys: &mut crate::keys::Keys) -> anyhow::Result<&'a Method<T>> {
        // Telling whether one is offered makes its schema, which is too slow to do for all in each of 10,000 variants.
        let asked = keys.table.get("method").and_then(|value| value.get_ref().as_str()).unwrap_or(name);
        let is_offered = |it: &&Method<T>| (it.keys)().is_some();
        let offered: Vec<_> = match list.iter().find(|it| it.name == asked).filter(is_offered) {
            Some(entry) => vec![entry.name],
            None => list.iter().filter(is_offered).map(|it| it.name).collect(),
        };
        let method = keys.method(name, &offered)?;
        Ok(list.iter().find(|entry| entry.name == method).expect("the name is from this list"))
    }
}
