//! No crate's modules import each other in a circle.
//!
//! Only siblings are compared. A module counts as one with all that is inside it, and may use its parent's own items.

use itertools::Itertools;
use regex::Regex;
use std::collections::{BTreeMap, BTreeSet};
use std::{fs, path::Path, sync::LazyLock};

/// From the crate's root, without `crate`.
type ModulePath = Vec<String>;

fn pattern(text: &str) -> Regex {
    Regex::new(text).unwrap()
}

static NOT_CODE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r##"//.*|(?s:r#".*?"#|'\\?"'|"(?:\\.|[^"\\])*"|\n#\[cfg\(test\)\]\nmod \w+ \{.*?\n\})"##));
static TOKEN: LazyLock<Regex> = LazyLock::new(|| pattern(r"\w+|::|\S"));

struct Module {
    /// The names that it defines, as far as a glob import needs them.
    items: BTreeSet<String>,
    /// Every path in its code, as written, and whether it stands in a `use`.
    paths: Vec<(Vec<String>, bool)>,
}

impl Module {
    fn parse(source: &str) -> Module {
        let code = NOT_CODE.replace_all(source, " ");
        let tokens = TOKEN.find_iter(&code).map(|token| token.as_str()).collect_vec();
        let defines = |word| ["struct", "enum", "trait", "type", "fn", "const", "static"].contains(&word);
        let items = tokens.windows(2).filter(|pair| defines(pair[0])).map(|pair| pair[1].into()).collect();
        let (mut rest, mut paths) = (&tokens[..], Vec::new());
        while let [before, after @ ..] = rest {
            rest = after;
            if *before == "use" || rest.get(1) == Some(&"::") {
                paths.extend(expand(&mut rest).into_iter().map(|path| (path, *before == "use")));
            }
        }
        Module { items, paths }
    }
}

/// Takes one path off `tokens`, or all those of a tree such as `a::{b, c::*}`.
fn expand(tokens: &mut &[&str]) -> Vec<Vec<String>> {
    let Some(first) = tokens.split_off_first() else { return Vec::new() };
    if *first == "{" {
        let mut paths = Vec::new();
        while tokens[0] != "}" {
            paths.extend(expand(tokens));
        }
        tokens.split_off_first();
        return paths;
    }
    let Some(after) = tokens.strip_prefix(&["::"]) else { return vec![vec![first.to_string()]] };
    *tokens = after;
    expand(tokens).into_iter().map(|rest| [vec![first.to_string()], rest].concat()).collect()
}

struct Crate(BTreeMap<ModulePath, Module>);

impl Crate {
    fn read(src: &Path) -> Crate {
        let files = walkdir::WalkDir::new(src).into_iter().map(|entry| entry.unwrap().into_path());
        let modules = files.filter(|file| file.extension().is_some_and(|it| it == "rs")).map(|file| {
            let name = file.strip_prefix(src).unwrap().with_extension("");
            let parts = name.iter().map(|part| part.to_str().unwrap().to_string());
            let path = parts.filter(|part| !["lib", "main", "mod"].contains(&part.as_str())).collect();
            (path, Module::parse(&fs::read_to_string(&file).unwrap()))
        });
        Crate(modules.collect())
    }

    /// The module that `path` leads to from `at`. A name that a parent imports from a child is that child's.
    fn resolve(&self, at: &[String], path: &[String]) -> ModulePath {
        let [first, rest @ ..] = path else { return at.to_vec() };
        let child =
            |name: &String| Some([at, std::slice::from_ref(name)].concat()).filter(|it| self.0.contains_key(it));
        match (first.as_str(), child(first)) {
            ("crate", _) => self.resolve(&[], rest),
            ("super", _) => self.resolve(&at[..at.len().saturating_sub(1)], rest),
            ("self", _) => self.resolve(at, rest),
            (_, Some(child)) => self.resolve(&child, rest),
            (_, None) => {
                let imports = self.0[at].paths.iter().filter(|(_, is_use)| *is_use);
                let mut from_children = imports.filter_map(|(path, _)| Some((child(&path[0])?, path.last()?)));
                let source = from_children
                    .find(|(child, name)| *name == first || (*name == "*" && self.0[child].items.contains(first)));
                source.map_or(at.to_vec(), |(child, _)| child)
            }
        }
    }

    /// Every import between siblings that lies on a circle.
    fn circular_imports(&self) -> Vec<String> {
        let mut edges = BTreeSet::new();
        for (from, module) in &self.0 {
            for to in module.paths.iter().map(|(path, _)| self.resolve(from, path)) {
                let fork = from.iter().zip(&to).position(|(a, b)| a != b);
                edges.extend(fork.map(|fork| (from[..=fork].join("::"), to[..=fork].join("::"))));
            }
        }
        let leads_back = |(from, to): &&(String, String)| {
            let (mut seen, mut next) = (BTreeSet::new(), vec![to]);
            while let Some(at) = next.pop() {
                next.extend(edges.iter().filter(|(a, b)| a == at && seen.insert(b)).map(|(_, b)| b));
            }
            seen.contains(from)
        };
        edges.iter().filter(leads_back).map(|(from, to)| format!("{from} -> {to}")).collect()
    }
}

#[test]
fn no_crate_of_the_product_has_a_circle_of_modules() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let folders = [root.into(), root.join("crates")].into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    let sources = folders.map(|entry| entry.unwrap().path().join("src")).filter(|src| src.is_dir()).collect_vec();
    assert!(["cli/src", "crates/engine/src"].iter().all(|known| sources.contains(&root.join(known))));
    let found = sources.iter().flat_map(|src| {
        let name = src.strip_prefix(root).unwrap().display();
        Crate::read(src).circular_imports().into_iter().map(move |import| format!("{name}: {import}"))
    });
    let found = found.sorted().join("\n");
    assert!(found.is_empty(), "these imports lie on circles:\n{found}");
}

#[test]
fn a_planted_circle_is_found_however_it_is_spelt() {
    let found_with = |code: &str| {
        let src = tempfile::tempdir().unwrap();
        fs::create_dir(src.path().join("c")).unwrap();
        for (file, code) in [
            ("lib.rs", "mod a; mod b; mod c; pub use a::{A, named}; pub struct Own; pub use b::*;"),
            ("a.rs", "use crate::b::B; pub struct A;"),
            ("b.rs", "use super::c; pub struct B;"),
            ("c/mod.rs", "mod inner; use inner::Inner; struct Outer;"),
            ("c/inner.rs", &format!("use super::Outer;\n{code}")),
        ] {
            fs::write(src.path().join(file), code).unwrap();
        }
        Crate::read(src.path()).circular_imports()
    };
    for code in [
        "use crate::a::A;",
        "use crate::{Own, a::{self, A as Other}};",
        "use super::super::a::*;",
        "use crate::A;",
        "fn f() { g('\"', format!(\"{}\", crate::a::named())); }",
    ] {
        assert_eq!(found_with(code), ["a -> b", "b -> c", "c -> a"], "{code}");
    }
    assert_eq!(found_with("use crate::B;"), ["b -> c", "c -> b"]);
    for code in ["use crate::Own;", "/// [`crate::a::A`]", "#[cfg(test)]\nmod tests {\n    use crate::a::A;\n}"] {
        assert_eq!(found_with(code), [""; 0], "{code}");
    }
}

#[test]
fn the_architecture_page_lists_every_crate_with_what_it_uses() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let page = fs::read_to_string(root.join("docs/architecture.md")).unwrap();
    let libraries = fs::read_dir(root.join("crates")).unwrap().map(|entry| entry.unwrap().path());
    for folder in libraries.chain(["cli", "coordinator", "proto", "worker"].map(|name| root.join(name))) {
        let manifest = fs::read_to_string(folder.join("Cargo.toml")).unwrap();
        let section = manifest.split("[dependencies]").nth(1).unwrap().split("\n[").next().unwrap();
        let uses = section.lines().filter_map(|line| line.strip_prefix("prefixlab-")?.split('.').next()).join(", ");
        let name = folder.file_name().unwrap().to_str().unwrap();
        let row = page.lines().find(|line| line.starts_with(&format!("| [{name}]"))).unwrap();
        assert_eq!(row.rsplit('|').nth(1).unwrap().trim(), uses, "{name}");
    }
}
