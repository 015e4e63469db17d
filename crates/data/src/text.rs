//! A file's bytes as text, within limits.

use anyhow::{Context, Result, ensure};
use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use std::cell::Cell;
use std::io::{self, BufRead, BufReader, Read};
use std::{fs::File, path::Path, rc::Rc};

pub const MAX_ROW_BYTES: usize = 1 << 20;
const MAX_FILE_BYTES: u64 = 16 << 30;
/// What readers may hold beyond the row that they are on.
const READ_AHEAD: usize = 128 << 10;
pub const TOO_LONG: &str =
    "a row is longer than the limit of 1 MiB; put each row on its own line, and close every quote";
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
pub fn unpacked(path: &Path, encoding: Option<&'static Encoding>) -> Result<impl Read + use<>> {
    let (file, is_packed) = (open(path)?, path.extension().is_some_and(|end| end.eq_ignore_ascii_case("gz")));
    let bytes: Box<dyn Read> =
        if is_packed { Box::new(flate2::read::MultiGzDecoder::new(file)) } else { Box::new(file) };
    Ok(decoded(bytes, encoding))
}

/// Fails when too much is read between two calls of [`Meter::end_row`], so that no reader's memory can grow unbounded.
#[derive(Clone, Default)]
pub struct Meter(Rc<Cell<usize>>);

struct Metered {
    inner: Box<dyn Read>,
    meter: Meter,
    total: u64,
}

impl Meter {
    pub fn open(&self, path: &Path, encoding: Option<&'static Encoding>) -> Result<impl BufRead + use<>> {
        Ok(BufReader::new(Metered { inner: Box::new(unpacked(path, encoding)?), meter: self.clone(), total: 0 }))
    }

    pub fn end_row(&self) {
        self.0.set(0);
    }
}

impl Read for Metered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.meter.0.get() > MAX_ROW_BYTES + READ_AHEAD {
            return Err(io::Error::other(TOO_LONG));
        }
        if self.total > MAX_FILE_BYTES {
            return Err(io::Error::other("the file unpacks to more than the limit of 16 GiB; take a sample"));
        }
        let count = self.inner.read(buffer)?;
        self.meter.0.set(self.meter.0.get() + count);
        self.total += count as u64;
        Ok(count)
    }
}

/// Each line that is not blank, with its number. A line ends at LF, CRLF or CR.
pub fn lines(mut reader: impl BufRead) -> impl Iterator<Item = (u64, Result<String>)> {
    let (mut number, mut after_return) = (0, false);
    let mut next = move || {
        let mut line = Vec::new();
        loop {
            let buffer = reader.fill_buf()?;
            if std::mem::take(&mut after_return) && buffer.starts_with(b"\n") {
                reader.consume(1);
                continue;
            }
            let end = memchr::memchr2(b'\n', b'\r', buffer);
            line.extend(&buffer[..end.unwrap_or(buffer.len())]);
            ensure!(line.len() <= MAX_ROW_BYTES, TOO_LONG);
            after_return = end.is_some_and(|end| buffer[end] == b'\r');
            let used = end.map_or(buffer.len(), |end| end + 1);
            reader.consume(used);
            if end.is_some() || used == 0 {
                return (used > 0 || !line.is_empty())
                    .then(|| String::from_utf8(line).ok().context(NOT_UTF_8))
                    .transpose();
            }
        }
    };
    let all = std::iter::from_fn(move || {
        number += 1;
        Some((number, next().transpose()?))
    });
    all.filter(|(_, line)| !line.as_ref().is_ok_and(|line| line.trim().is_empty()))
}
