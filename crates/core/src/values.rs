//! Numbers whose range is checked as they are read, so that the error carries their line.

use serde::{Deserialize, Serialize};

macro_rules! checked {
    ($name:ident($inner:ty) read as $read:literal $from:ty, $expected:literal, $schema:tt, $test:expr) => {
        #[doc = concat!("Holds ", $expected, ".")]
        #[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
        #[serde(try_from = $read)]
        pub struct $name(pub $inner);

        impl schemars::JsonSchema for $name {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($name).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }

        impl TryFrom<$from> for $name {
            type Error = String;

            fn try_from(value: $from) -> Result<$name, String> {
                if $test(value) {
                    Ok($name(value as $inner))
                } else {
                    Err(format!("expected {}, found {value}", $expected))
                }
            }
        }
    };
}

checked!(Count(usize) read as "i64" i64, "a whole number from 1 to 1,000,000,000",
    { "type": "integer", "minimum": 1, "maximum": 1_000_000_000 }, |n| (1..=1_000_000_000).contains(&n));
checked!(Positive(f64) read as "f64" f64, "a number above 0",
    { "type": "number", "exclusiveMinimum": 0 }, |x: f64| x > 0.0 && x.is_finite());
checked!(NonNegative(f64) read as "f64" f64, "a number of at least 0",
    { "type": "number", "minimum": 0 }, |x: f64| x >= 0.0 && x.is_finite());
checked!(Share(f64) read as "f64" f64, "a number from 0 to 1",
    { "type": "number", "minimum": 0, "maximum": 1 }, |x| (0.0..=1.0).contains(&x));
