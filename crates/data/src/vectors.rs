//! A user's word vectors: on each line a word and its numbers, as GloVe and the counter-fitted vectors are saved.

use anyhow::{Context, Result, ensure};
use std::path::Path;

const MAX_BYTES: u64 = 2 << 30;

pub struct WordVectors {
    pub words: Vec<String>,
    pub width: usize,
    /// `[words, width]`
    pub values: Vec<f32>,
}

/// The file's bytes, once they are known to parse.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let cannot_read = || format!("cannot read {} as UTF-8 text", path.display());
    let size = path.metadata().with_context(cannot_read)?.len();
    ensure!(size <= MAX_BYTES, "{} is larger than the limit of 2 GiB; keep its most frequent words", path.display());
    let text = std::fs::read_to_string(path).with_context(cannot_read)?;
    WordVectors::parse(&text).with_context(|| path.display().to_string())?;
    Ok(text.into_bytes())
}

impl WordVectors {
    pub fn parse(text: &str) -> Result<WordVectors> {
        let mut vectors = WordVectors { words: Vec::new(), width: 0, values: Vec::new() };
        for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1..) {
            let mut fields = line.split_ascii_whitespace();
            let Some(word) = fields.next() else { continue };
            let values: Option<Vec<f32>> =
                fields.map(|field| field.parse().ok().filter(|x: &f32| x.is_finite())).collect();
            if vectors.words.is_empty() {
                vectors.width = values.as_ref().map_or(0, Vec::len).max(2);
            }
            let values = values.filter(|values| values.len() == vectors.width).with_context(|| {
                format!(
                    "line {number}: expected a word and {} numbers, separated by spaces, and no header",
                    vectors.width
                )
            })?;
            vectors.words.push(word.into());
            vectors.values.extend(values);
        }
        ensure!(!vectors.words.is_empty(), "the file has no vectors; write a word and its numbers on each line");
        Ok(vectors)
    }
}
