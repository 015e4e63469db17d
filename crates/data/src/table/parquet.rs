//! Parquet, with the class names that Hugging Face's `datasets` keeps in it.

use super::{Each, Field, Row};
use crate::text;
use anyhow::{Context, Result, anyhow, ensure};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field as ParquetField;
use parquet::schema::types::Type;
use serde_json::Value;
use std::panic::{self, AssertUnwindSafe};
use std::{path::Path, sync::Once};

pub fn for_each_row(path: &Path, each: Each) -> Result<()> {
    let file = text::open(path)?;
    let damaged = || format!("{} is not a whole Parquet file; fetch or save it again", path.display());
    let reader = no_panic(|| SerializedFileReader::new(file)).with_context(damaged)?;
    let metadata = reader.metadata().file_metadata();
    // Lists and images cannot be a text or a label, and are not even read.
    let all = metadata.schema().get_fields();
    let fields: Vec<_> = all.iter().filter(|field| field.is_primitive()).cloned().collect();
    ensure!(
        !fields.is_empty(),
        "{} has no plain column; save the text and the label as columns of their own",
        path.display()
    );
    let names: Vec<&str> = all.iter().map(|field| field.name()).collect();
    let features = metadata.key_value_metadata().into_iter().flatten().find(|entry| entry.key == "huggingface");
    let features: Value =
        features.and_then(|entry| serde_json::from_str(entry.value.as_ref()?).ok()).unwrap_or_default();
    let class_names =
        |name: &&str| serde_json::from_value(features["info"]["features"][name]["names"].clone()).unwrap_or_default();
    let class_names: Vec<Vec<String>> = names.iter().map(class_names).collect();

    let plain = Type::group_type_builder(metadata.schema().name()).with_fields(fields);
    let mut rows = no_panic(|| reader.get_row_iter(Some(plain.build()?))).with_context(damaged)?;
    for number in 1u64.. {
        let Some(row) = no_panic(|| rows.next().transpose()).with_context(damaged)? else { break };
        let mut plain = row.into_columns().into_iter().map(|(_, field)| cell(field));
        let cells = all
            .iter()
            .map(|field| field.is_primitive().then(|| plain.next()).flatten().unwrap_or(Ok(Field::Nested)))
            .collect::<Result<_>>();
        let flow = cells.and_then(|cells| each(&mut Row { names: names.clone(), cells, class_names: &class_names }));
        if flow.with_context(|| format!("{}, row {number}", path.display()))?.is_break() {
            break;
        }
    }
    Ok(())
}

fn cell(field: ParquetField) -> Result<Field> {
    let text = match field {
        ParquetField::Str(text) => text,
        ParquetField::Null => String::new(),
        ParquetField::Bytes(bytes) => {
            return Ok(str::from_utf8(bytes.data()).map_or(Field::Nested, |text| Field::Text(text.into())));
        }
        ParquetField::Bool(_)
        | ParquetField::Byte(_)
        | ParquetField::Short(_)
        | ParquetField::Int(_)
        | ParquetField::Long(_)
        | ParquetField::UByte(_)
        | ParquetField::UShort(_)
        | ParquetField::UInt(_)
        | ParquetField::ULong(_)
        | ParquetField::Float(_)
        | ParquetField::Double(_) => field.to_string(),
        _ => return Ok(Field::Nested),
    };
    Ok(Field::Text(text))
}

/// The library panics on some damaged files, which here is an error like any other.
fn no_panic<T>(call: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T> {
    thread_local!(static IS_READING: std::cell::Cell<bool> = const { std::cell::Cell::new(false) });
    static QUIET: Once = Once::new();
    QUIET.call_once(|| {
        let usual = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !IS_READING.get() {
                usual(panic)
            }
        }));
    });
    IS_READING.set(true);
    let result = panic::catch_unwind(AssertUnwindSafe(call));
    IS_READING.set(false);
    result
        .map_err(|_| anyhow!("its pages do not fit its index"))?
        .map_err(|error| anyhow!("{:.300}", error.to_string()))
}
