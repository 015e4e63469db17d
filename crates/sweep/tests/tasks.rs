//! Data files as people save them. `PROPTEST_CASES=200000` turns the property tests into a long fuzz run.

use anyhow::{Result, bail};
use prefixlab_core::hub::Hub;
use prefixlab_data::guess;
use prefixlab_data::splits::Splits;
use prefixlab_data::table::Layout;
use prefixlab_sweep::sweep::Sweep;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::collections::BTreeSet;
use std::io::Write;
use std::{fs, path::PathBuf};

/// Written by Hugging Face's `datasets`, with a column of lists, and `yes` as class 0.
const PARQUET: &[u8] = include_bytes!("files/rows.parquet");
const CSV: &str = "text,label\n\"a café, \"\"quoted\"\"\",no\n\"two\nlines\",yes\nunlabelled,\nplain,no\n";
const JSON_LINES: &str = r#"{"text": "a café, \"quoted\"", "label": "no"}
{"label": "yes", "text": "two\nlines", "more": [1]}
{"text": "unlabelled"}
{"text": "plain", "label": "no"}"#;

/// As `DataFrame.to_json` writes it by default.
const PANDAS: &str = r#"{"text":{"0":"a café, \"quoted\"","1":"two\nlines","2":"unlabelled","3":"plain"},"label":{"0":0.0,"1":1.0,"2":null,"3":0.0}}"#;

/// A data set whose files are those of a folder.
struct Folder(PathBuf);

impl Hub for Folder {
    fn list(&self, _: &str) -> Result<Vec<String>> {
        let files = walkdir::WalkDir::new(&self.0).into_iter().flatten();
        Ok(files.map(|file| file.path().strip_prefix(&self.0).unwrap().display().to_string()).collect())
    }

    fn fetch(&self, _: &str, file: &str) -> Result<PathBuf> {
        if file.contains("unused") { bail!("{file} need not be fetched") } else { Ok(self.0.join(file)) }
    }
}

fn load(files: &[(&str, &[u8])], keys: &str, needs_dev: bool) -> Result<Splits> {
    let folder = tempfile::tempdir()?;
    for (name, bytes) in files {
        fs::create_dir_all(folder.path().join(name).parent().unwrap())?;
        fs::write(folder.path().join(name), bytes)?;
    }
    let labels = if keys.contains("labels") { "" } else { "labels = ['no', 'yes']" };
    let text = format!("model = 'm'\n[prefixes.standard]\n[tasks.t]\ntemplate = '{{text}}'\n{labels}\n{keys}");
    let sweep = Sweep::parse(&folder.path().join("s.toml"), &text)?;
    Splits::read(&sweep.tasks[0].variants[0].keys, folder.path(), 1, needs_dev, &Folder(folder.path().into()))
}

fn read(name: &str, bytes: impl AsRef<[u8]>, keys: &str) -> Result<Vec<(u32, usize, String)>> {
    let test = load(&[(name, bytes.as_ref())], &format!("test = '{name}'\n{keys}"), false)?.test;
    Ok(test.examples.into_iter().map(|it| (it.row, it.label, it.text)).collect())
}

fn gzipped(text: &str) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    packer.write_all(text.as_bytes()).unwrap();
    packer.finish().unwrap()
}

fn forms() -> Vec<(&'static str, Vec<u8>, &'static str)> {
    let with = |separator: &str| CSV.replace(',', separator).replace(&format!("café{separator}"), "café,");
    let headless = CSV.split_once('\n').unwrap().1;
    let utf16 = "\u{feff}".encode_utf16().chain(with("\t").encode_utf16()).flat_map(u16::to_le_bytes).collect();
    vec![
        ("a.csv", CSV.into(), ""),
        (
            "a.CSV",
            format!("\u{feff}{}", CSV.replace("no\n", "No \r\n\r\n,\r\n").replace("text,label", " Text ,LABEL")).into(),
            "",
        ),
        ("a.csv", format!("sep=;\nReviews, March;\n\n{}", with(";")).into(), ""),
        ("a.csv", CSV.replace("no\n", "0.0\r").replace("yes\n", "1\r").into(), ""),
        ("a.csv", CSV.replace("plain", "text,label\nplain").into(), ""),
        (
            "a.csv",
            CSV.replace("text,label", "review,Verdict").into(),
            "columns = { text = 'review', label = 'verdict' }",
        ),
        ("a.csv", format!("A title\n{headless}").into(), "columns = { text = 1, label = 2 }"),
        ("a.csv", CSV.into(), "columns = { text = 1, label = 2 }"),
        ("a.csv", CSV.replace("text,label", "x,z").into(), "columns = { text = 1, label = 2 }\nheader = true"),
        ("a.csv", CSV.replace(",no", ",N:x").replace(",yes", ",2").into(), "labels = { 'N:*' = 'no', 2 = 'yes' }"),
        ("a.csv", CSV.chars().map(|letter| letter as u8).collect(), "encoding = 'latin1'"),
        ("a.csv", CSV.replace(",yes", ",Ｙｅｓ.").into(), ""),
        ("a.csv.gz", gzipped(CSV), ""),
        ("a.tsv", with("\t").into(), ""),
        ("a.txt", utf16, ""),
        ("a.jsonl", JSON_LINES.into(), ""),
        ("a.json", JSON_LINES.replace("\"no\"", "0").into(), ""),
        ("a", format!("\u{feff}[\n{}\n]", JSON_LINES.replace("}\n", "},\n")).into(), ""),
        ("a.csv", CSV.chars().map(|letter| letter as u8).collect(), "encoding = 'latin-1'"),
        ("a.jsonl", JSON_LINES.replace("\"unlabelled\"", "\"NaN\", \"label\": NaN").into(), ""),
        ("a.json", PANDAS.into(), ""),
        (
            "a.json",
            format!("{{\"rows\": [{}], \"other\": [{{\"a\": 1}}]}}", JSON_LINES.replace("}\n", "},")).into(),
            "",
        ),
        ("a.xlsx", include_bytes!("files/rows.xlsx").into(), ""),
        ("a.parquet", PARQUET.into(), ""),
    ]
}

#[test]
fn every_form_of_one_table_reads_the_same() {
    let expected = [(1, 0, "a café, \"quoted\""), (2, 1, "two\nlines"), (4, 0, "plain")]
        .map(|(row, label, text)| (row, label, text.into()));
    for (name, bytes, keys) in forms() {
        let shown = String::from_utf8_lossy(&bytes).into_owned();
        assert_eq!(
            read(name, bytes, keys).map_err(|error| format!("{error:#}")),
            Ok(expected.to_vec()),
            "{name}, {keys}: {shown}"
        );
    }
    let warnings = load(&[("a.csv", CSV.as_bytes())], "test = 'a.csv'", false).unwrap().warnings;
    assert_eq!(warnings, ["1 of the 4 rows of a.csv have no label, and are left out"]);
}

#[test]
fn quotes_and_commas_are_plain_text_in_files_that_do_not_quote() {
    let texts = ["\"Go, he said", "so, well", "and she went\"", "a, b"];
    for (name, separator, keys) in [("sms", '\t', "columns = { label = 1, text = 2 }"), ("stsa.binary.dev", ' ', "")] {
        let file: String =
            texts.iter().enumerate().map(|(row, text)| format!("{}{separator}{text}\r\n", row % 2)).collect();
        assert!(read(name, file, keys).unwrap().iter().map(|row| &row.2).eq(&texts), "{name}");
    }
}

#[test]
fn what_only_looks_like_a_row_a_header_or_a_label_is_not_taken_for_one() {
    assert_eq!(read("a.csv", "text,label\n\"Price:\n1,000\",1\nb,0", "").unwrap()[0].2, "Price:\n1,000");
    assert_eq!(read("a.csv", "label,text\n0,\"Price:\n1,000\"", "format = 'csv'").unwrap()[0].2, "Price:\n1,000");
    assert_eq!(read("a.csv", "label,text\nno,\"a\nyes,b\nno,c\"\nno,d", "").unwrap()[0].2, "a\nyes,b\nno,c");
    assert_eq!(read("a.csv", format!("page,text,label\n{},a,no", "x".repeat(3 << 20)), "").unwrap()[0].2, "a");
    let keys = "columns = { text = 1, label = 2 }\nlabels = { spam = 'spam', '*' = 'other' }";
    assert_eq!(read("a.csv", "text,label\na,\nb,ham", keys).unwrap(), [(2, 1, "b".into())]);

    let text = |row| if row == 5 { "Question?".into() } else { format!("i feel {row}") };
    let file = tempfile::Builder::new().suffix(".txt").tempfile().unwrap();
    fs::write(&file, (0..30).map(|row| format!("{};{}\n", text(row), row % 3 - 1)).collect::<String>()).unwrap();
    let columns = guess::columns(file.path(), &Layout::default(), &[]).unwrap();
    assert!(columns.names.is_empty());
    assert!(guess::labels(&[file.path().into()], &columns).unwrap().keys().eq(["-1", "0", "1"]));
}

#[test]
fn what_would_be_misread_is_refused_with_its_place_and_a_remedy() {
    let long = format!("text,label\na,no\n\"{}\",no", "a\n".repeat(1 << 20));
    let cases: [(&str, &[u8], &str, &[&str]); 18] = [
        ("a.csv", b"text,label\n\"a,no\nb,yes\nthe \"best\" one,no", "", &["line 2", "not closed"]),
        ("a.csv", b"text,label\na,no\n\"b,yes\nc,no\n", "", &["line 3", "not closed"]),
        ("a.csv", b"label,text,note\nno,a,\"5 star\nyes,b,x\n", "", &["line 2", "not closed"]),
        ("a.csv", b"label,text,,\nno,Hi, see you,", "", &["line 2", "3 cells, where 2"]),
        ("a.csv", b"text,label\na,-1\nb,0\nc,1", "labels = ['bad', 'fair', 'good']", &["count from -1"]),
        (
            "a.csv",
            b"sentence,label\na,no",
            "",
            &["no column `text`; the file has `sentence`, `label`", "columns = { text = "],
        ),
        ("a.tsv", b"index\ttext\n1\ta", "", &["no column `label`", "or name a file that has labels"]),
        ("a.jsonl", br#"{"text": "a"}"#, "", &["no column `label`"]),
        ("a.csv", b"text,label\na,-1", "", &["no row of", "has a label"]),
        ("a.csv", b"text,label\r\na,no\r\n\r\ncaf\xe9,no", "", &["line 4", "not UTF-8", "encoding = "]),
        ("a.csv", b"label,text\nno,a\nno,a\nyes,b, c", "", &["line 4", "3 cells", "put quotes"]),
        ("a.csv", b"text,label\na,0\nb,\"0,1\"", "", &["line 3", "multi-label"]),
        ("a.csv", b"text,label\na,1\nb,2", "", &["line 3", "unknown label \"2\"", "labels = {"]),
        ("a.csv", b"text,label\na,1\nb,1", "", &["none is 0"]),
        ("a.csv", b"text,text,label\na,b,no", "", &["two columns have the same name"]),
        ("a.csv", long.as_bytes(), "", &["line 3", "limit of 1 MiB"]),
        ("a.parquet", PARQUET, "labels = ['negative', 'positive']", &["row 1", "unknown label \"no\""]),
        ("a.csv", b"PK\x03\x04", "", &["spreadsheet"]),
    ];
    for (name, bytes, keys, expected) in cases {
        let error = format!("{:#}", read(name, bytes, keys).unwrap_err());
        assert!(expected.iter().all(|part| error.contains(part)), "{expected:?}: {error}");
    }
    assert!(format!("{:#}", load(&[], "test = '/dev/zero'", false).err().unwrap()).contains("limit of 64 MiB"));
}

#[test]
fn one_file_is_split_with_no_text_on_two_sides() {
    let rows = (0..300).map(|row| format!("text {},{}\n", row % 200, u8::from(row % 4 == 0)));
    let file = [("a.csv", &*["text,label\n".into(), rows.collect::<String>()].concat().into_bytes().leak())];
    let [with_dev, without] = [true, false].map(|needs_dev| load(&file, "train = 'a.csv'", needs_dev).unwrap());
    assert!(without.dev.is_none() && without.test.examples == with_dev.test.examples);
    let parts = [with_dev.train.unwrap(), with_dev.dev.unwrap(), with_dev.test].map(|split| split.examples);
    assert_eq!(parts.iter().map(Vec::len).sum::<usize>(), 300);
    for (own, other) in [(0, 1), (0, 2), (1, 2)] {
        assert!(parts[own].iter().all(|row| parts[other].iter().all(|it| it.text != row.text)));
    }
    let share = parts[2].iter().filter(|row| row.label == 1).count() as f64 / parts[2].len() as f64;
    assert!((60..=120).contains(&parts[2].len()) && (0.2..0.3).contains(&share));

    let warnings = load(&file, "train = 'a.csv'\ntest = 'a.csv'\nrows = { test = 8 }", false).unwrap().warnings;
    assert!(warnings[0].starts_with("8 of the 8 test rows of a.csv are training rows too"), "{warnings:?}");
}

#[test]
fn a_data_sets_splits_are_found_among_its_files() {
    let (rows, broken) = (CSV.as_bytes(), &b""[..]);
    let files = [
        ("en/train-00000-of-00002.parquet", PARQUET),
        ("en/train-00001-of-00002.parquet", PARQUET),
        ("en/train_unused.csv", broken),
        ("en/validation.csv", rows),
        ("en/test.csv", rows),
        ("unused/test.csv", broken),
        ("README.md", broken),
    ];
    let splits = load(&files, "dataset = 'a/b'\nsubset = 'en'", true).unwrap();
    assert_eq!(splits.train.unwrap().examples.iter().map(|it| it.row).collect::<Vec<_>>(), [1, 2, 4, 5, 6, 8]);
    assert_eq!((splits.dev.unwrap().name(), splits.test.name()), ("a/b/en/validation.csv", "a/b/en/test.csv"));
    assert!(load(&files, "dataset = 'a/b'\nsubset = 'en'\ntest = 'validation'", false).unwrap().dev.is_none());
    for (files, keys, expected) in [
        (&files[..], "", "several subsets"),
        (&files[1..], "subset = 'en'", "only 1 of the 2 files"),
        (&files[..], "subset = 'en'\ndev = 'valid'", "no split `valid`"),
    ] {
        let error = load(files, &format!("dataset = 'a/b'\n{keys}"), true).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_data_sets_card_decides_its_splits() {
    let card = "---\nconfigs:\n- config_name: mnli\n  data_files:\n  - split: train\n    path: mnli/part-*\n  - split: validation_matched\n    \
                path: mnli/matched.csv\n  - split: validation_mismatched\n    path: mnli/unused.csv\n- config_name: rte\n  data_dir: rte\n---\n";
    let rows = (0..50).map(|row| format!("text {row},{}\n", row % 2)).collect::<String>();
    let rows = format!("text,label\n{rows}");
    let names = ["mnli/part-0.csv", "mnli/matched.csv", "mnli/unused.csv", "rte/test.en.csv", "rte/test.de.csv"];
    let files: Vec<_> =
        names.iter().map(|&name| (name, rows.as_bytes())).chain([("README.md", card.as_bytes())]).collect();
    let splits = load(&files, "dataset = 'a/b'\nsubset = 'mnli'", true).unwrap();
    assert_eq!(
        (splits.train.unwrap().name(), splits.dev.unwrap().name()),
        ("a/b/mnli/part-0.csv", "a/b/mnli/matched.csv")
    );
    for (keys, expected) in [("", "mnli, rte"), ("subset = 'rte'", "several files could be the split `test`")] {
        let error = load(&files, &format!("dataset = 'a/b'\n{keys}"), false).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn a_files_classes_go_all_by_name_or_all_by_number() {
    // Written by pyarrow with Brotli. It stores 0, 1, 0 under the class names "1" and "2".
    let classes = |labels: &str| {
        let rows = read("a.parquet", include_bytes!("files/numbered.parquet"), &format!("labels = {labels}"))?;
        anyhow::Ok(rows.into_iter().map(|row| row.1).collect::<Vec<_>>())
    };
    for labels in ["{ 0 = 'bad', 1 = 'good' }", "{ 1 = 'bad', 2 = 'good' }", "['bad', 'good']"] {
        assert_eq!(classes(labels).unwrap(), [0, 1, 0], "{labels}");
    }
    assert!(format!("{:#}", classes("{ 0 = 'bad', 1 = 'fair', 2 = 'good' }").unwrap_err()).contains("fits both"));
}

/// The texts of the training, dev and test rows of a file that has these rows.
fn sides(rows: &[u16], keys: &str) -> [BTreeSet<String>; 3] {
    let file = format!("text,label\n{}", rows.iter().map(|row| format!("{row},{}\n", row % 2)).collect::<String>());
    let Splits { train, dev, test, .. } =
        load(&[("a.csv", file.as_bytes())], &format!("train = 'a.csv'\n{keys}"), true).unwrap();
    [train.unwrap(), dev.unwrap(), test].map(|split| split.examples.into_iter().map(|it| it.text).collect())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_text_survives_every_format(texts in prop::collection::vec("(\\PC|[\n\t\",;]){1,20}", 1..5), separator in prop::sample::select(&b",;\t"[..])) {
        let mut writer = csv::WriterBuilder::new().delimiter(separator).from_writer(Vec::new());
        [["text", "label"]].into_iter().chain(texts.iter().map(|text| [text, "yes"])).for_each(|row| writer.write_record(row).unwrap());
        let objects: Vec<_> = texts.iter().map(|text| serde_json::json!({ "text": text, "label": "yes" })).collect();
        let lines: String = objects.iter().map(|object| format!("{object}\n")).collect();
        for (name, bytes) in [("a.csv", writer.into_inner().unwrap()), ("a.jsonl", lines.into()), ("a.json", serde_json::to_vec(&objects).unwrap())] {
            let rows = read(name, bytes, "").map_err(|error| TestCaseError::fail(format!("{error:#}")))?;
            prop_assert!(rows.iter().map(|row| &row.2).eq(&texts), "{name}: {rows:?}");
        }
    }

    #[test]
    fn deleting_adding_or_reordering_rows_moves_no_other(order in Just((0..200).collect::<Vec<u16>>()).prop_shuffle()) {
        let all: Vec<_> = (0..200).collect();
        let rest: BTreeSet<_> = order[20..].iter().map(u16::to_string).collect();
        prop_assert_eq!(sides(&order[20..], ""), sides(&all, "").map(|side| &side & &rest));
        let sampled = "rows = { train = 30, test = 10 }";
        prop_assert_eq!(sides(&order, sampled), sides(&all, sampled));
        // A row that leaves a sample makes room for one other.
        prop_assert!(sides(&order[1..], sampled).iter().zip(sides(&all, sampled)).all(|(now, before)| (now - &before).len() <= 1));
    }

    #[test]
    fn a_damaged_file_is_read_or_refused_and_never_a_panic(
        form: prop::sample::Index,
        changes in prop::collection::vec((any::<prop::sample::Index>(), prop_oneof![any::<u8>(), prop::sample::select(&b"\",\n\t{}[]\0\xff"[..])]), 1..4),
        cut in prop::option::weighted(0.2, any::<prop::sample::Index>()),
    ) {
        let (name, mut bytes, keys) = forms().swap_remove(form.index(forms().len() + 6).min(forms().len() - 1));
        changes.into_iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = byte);
        bytes.truncate(cut.map_or(bytes.len(), |cut| cut.index(bytes.len())));
        if let Err(error) = read(name, &bytes, keys) {
            let error = format!("{error:#}");
            prop_assert!(error.contains(&format!("/{name}")) || error.contains(&format!("no row of {name} ")) || error.contains("say what each stands for"), "{}", error);
        }
        let file = tempfile::Builder::new().suffix(name).tempfile().unwrap();
        fs::write(&file, bytes).unwrap();
        let _ = guess::columns(file.path(), &Layout::default(), &[]).map(|columns| guess::labels(&[file.path().into()], &columns));
    }
}
