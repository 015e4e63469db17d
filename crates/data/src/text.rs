//! A file's bytes as text, within limits.

use anyhow::{Context, Result, ensure};
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use serde::{Deserialize, Deserializer, de::Error};
use std::io::{BufRead, BufReader, Read};
use std::{fs::File, path::Path};

/// With the columns that no task uses, such as a whole page or an image.
pub const MAX_ROW_BYTES: usize = 64 << 20;
const MAX_FILE_BYTES: u64 = 16 << 30;
pub const TOO_LONG: &str = "a row is longer than the limit of 64 MiB; put each row on its own line";
pub const NOT_UTF_8: &str = "the text is not UTF-8; save the file as that, or name its encoding: in a sweep as in \
    `encoding = \"windows-1252\"`, and for `init` and `predict` as in --encoding windows-1252";

pub fn open(path: &Path) -> Result<File> {
    let file = File::open(path)
        .with_context(|| format!("cannot open {} (a sweep's paths are relative to the sweep file)", path.display()))?;
    let facts = file.metadata()?;
    ensure!(!facts.is_dir(), "{} is a folder; name a file in it", path.display());
    ensure!(facts.len() <= MAX_FILE_BYTES, "{} is larger than the limit of 16 GiB; take a sample", path.display());
    Ok(file)
}

/// By its name on the web or in Python.
pub fn encoding(name: &str) -> Result<&'static Encoding, &'static str> {
    let name = name.to_lowercase().replace("cp932", "ms932").replace("cp949", "korean").replace("cp936", "gbk");
    let name = name.trim_end_matches("sig").trim_end_matches(['-', '_']);
    let spellings = [name.into(), name.replace('_', "-"), name.replace(['-', '_'], "")];
    let known = spellings.iter().find_map(|name| Encoding::for_label_no_replacement(name.as_bytes()));
    known.ok_or("expected the name of an encoding, such as windows-1252, latin-1 or shift_jis")
}

pub fn read_encoding<'de, D: Deserializer<'de>>(input: D) -> Result<Option<&'static Encoding>, D::Error> {
    encoding(&String::deserialize(input)?).map(Some).map_err(D::Error::custom)
}

/// UTF-8 passes through unchecked, so that its reader can name the line that is not.
pub fn decoded(bytes: impl Read, encoding: Option<&'static Encoding>) -> impl Read {
    let encoding = encoding.filter(|&encoding| encoding != encoding_rs::UTF_8);
    DecodeReaderBytesBuilder::new()
        .encoding(encoding)
        .bom_override(true)
        .utf8_passthru(true)
        .strip_bom(true)
        .build(bytes)
}

/// A file's text, unpacked if its name ends in `.gz`.
pub fn unpacked(path: &Path, encoding: Option<&'static Encoding>) -> Result<impl BufRead + use<>> {
    let (file, is_packed) = (open(path)?, path.extension().is_some_and(|end| end.eq_ignore_ascii_case("gz")));
    let bytes: Box<dyn Read> =
        if is_packed { Box::new(flate2::read::MultiGzDecoder::new(file)) } else { Box::new(file) };
    Ok(BufReader::with_capacity(64 << 10, decoded(bytes, encoding)))
}

/// Gives each line that is not blank, with its number. A line ends at LF, CRLF or CR.
pub struct Lines<R> {
    reader: R,
    number: u64,
    /// The LF that may follow is looked for only later, since a pipe may have nothing more yet.
    after_return: bool,
}

pub fn lines<R: BufRead>(reader: R) -> Lines<R> {
    Lines { reader, number: 0, after_return: false }
}

impl<R: BufRead> Lines<R> {
    /// How the last line ended.
    pub fn ending(&mut self) -> Result<&'static str> {
        if !std::mem::take(&mut self.after_return) {
            return Ok("\n");
        }
        let has_both = self.reader.fill_buf()?.starts_with(b"\n");
        self.reader.consume(has_both.into());
        Ok(if has_both { "\r\n" } else { "\r" })
    }

    /// Blank or not.
    pub fn next_line(&mut self) -> Result<Option<String>> {
        let mut line = Vec::new();
        self.number += 1;
        self.ending()?;
        loop {
            let buffer = self.reader.fill_buf()?;
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            line.extend(&buffer[..end.unwrap_or(buffer.len())]);
            ensure!(line.len() <= MAX_ROW_BYTES, TOO_LONG);
            self.after_return = end.is_some_and(|end| buffer[end] == b'\r');
            let used = end.map_or(buffer.len(), |end| end + 1);
            self.reader.consume(used);
            if end.is_some() || used == 0 {
                return (used > 0 || !line.is_empty())
                    .then(|| String::from_utf8(line).ok().context(NOT_UTF_8))
                    .transpose();
            }
        }
    }
}

impl<R: BufRead> Iterator for Lines<R> {
    type Item = (u64, Result<String>);

    fn next(&mut self) -> Option<Self::Item> {
        let line = std::iter::from_fn(|| self.next_line().transpose())
            .find(|line| !line.as_ref().is_ok_and(|it| it.trim().is_empty()))?;
        Some((self.number, line))
    }
}
