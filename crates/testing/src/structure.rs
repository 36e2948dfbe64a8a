//! Checks of how a crate's source is laid out. Code for tests and for docs is left out.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use syn::visit::{self, Visit};
use syn::{Attribute, Item, Type, UseTree};

/// A module or item, from the crate's root.
type Name = Vec<String>;

/// The modules of one crate.
#[derive(Debug)]
pub struct Source {
    modules: BTreeMap<Name, Module>,
}

/// What one file holds, with every path as it is written there.
#[derive(Debug, Default)]
struct Module {
    children: Vec<String>,
    /// What each `use` brings in, by the name that it gets.
    imports: BTreeMap<String, Name>,
    /// The modules of `use module::*`.
    globs: Vec<Name>,
    items: BTreeSet<String>,
    paths: BTreeSet<Name>,
    /// The types of its inherent `impl` blocks.
    implemented: BTreeSet<Name>,
}

impl Source {
    /// Parses the crate whose root is `root`, such as `src/lib.rs`. Panics if it cannot.
    pub fn read(root: impl AsRef<Path>) -> Self {
        let root = root.as_ref();
        let mut modules = BTreeMap::new();
        let mut unread = vec![(Name::new(), root.to_owned())];
        while let Some((name, file)) = unread.pop() {
            let text = fs::read_to_string(&file).unwrap_or_else(|why| panic!("{file:?}: {why}"));
            let mut module = Module::default();
            module.visit_file(
                &syn::parse_file(&text).unwrap_or_else(|why| panic!("{file:?}: {why}")),
            );
            for child in &module.children {
                let name = joined(&name, child);
                let folder = root.with_file_name(name.join("/"));
                let plain = folder.with_extension("rs");
                unread.push((name, if plain.exists() { plain } else { folder.join("mod.rs") }));
            }
            modules.insert(name, module);
        }
        Self { modules }
    }

    /// The imports that are part of a circle, one line each.
    ///
    /// A parent and its own descendants may use each other. Any other import counts as one between
    /// the two siblings that hold its ends, so neither nesting nor a re-export hides a circle.
    pub fn import_cycles(&self) -> Vec<String> {
        let mut edges = BTreeMap::new();
        for (from, module) in &self.modules {
            for item in module.paths.iter().filter_map(|path| self.resolve(from, path)) {
                let to = self.module_of(&item);
                if let Some(fork) = from.iter().zip(to).position(|(one, other)| one != other) {
                    let example = format!("{} uses {}", from.join("::"), item.join("::"));
                    edges.entry((from[..=fork].to_vec(), to[..=fork].to_vec())).or_insert(example);
                }
            }
        }
        let reaches = |start: &Name, goal: &Name| {
            let mut seen = BTreeSet::new();
            let mut open = vec![start];
            while let Some(at) = open.pop() {
                let next = edges.keys().filter(|(from, _)| from == at).map(|(_, to)| to);
                open.extend(next.filter(|&to| seen.insert(to)));
            }
            seen.contains(goal)
        };
        let circular = edges.iter().filter(|((from, to), _)| reaches(to, from));
        circular.map(|(_, example)| example.clone()).collect()
    }

    /// The types that have methods of their own in more than `most_files`, with those files.
    pub fn scattered_types(&self, most_files: usize) -> Vec<String> {
        let mut files: BTreeMap<Name, BTreeSet<String>> = BTreeMap::new();
        for (name, module) in &self.modules {
            for item in module.implemented.iter().filter_map(|path| self.resolve(name, path)) {
                files.entry(item).or_default().insert(name.join("::"));
            }
        }
        let scattered = files.into_iter().filter(|(_, files)| files.len() > most_files);
        scattered.map(|(item, files)| format!("{} in {files:?}", item.join("::"))).collect()
    }

    /// The module or item that `path` names in module `at`, unless it is another crate's.
    fn resolve(&self, at: &[String], path: &[String]) -> Option<Name> {
        let Some((first, rest)) = path.split_first() else { return Some(at.to_vec()) };
        // What follows a type is one of its variants or methods.
        let Some(module) = self.modules.get(at) else { return Some(at.to_vec()) };
        let found = match first.as_str() {
            "crate" => Name::new(),
            "self" => at.to_vec(),
            "super" => at.split_last()?.1.to_vec(),
            _ if module.items.contains(first) => joined(at, first),
            _ if let Some(import) = module.imports.get(first) => {
                self.resolve(at, Some(import).filter(|it| it[0] != *first)?)?
            }
            _ => module.globs.iter().filter(|glob| glob[0] != *first).find_map(|glob| {
                let other = self.resolve(at, glob).filter(|it| self.modules.contains_key(it))?;
                self.resolve(&other, &path[..1])
            })?,
        };
        self.resolve(&found, rest)
    }

    fn module_of<'a>(&self, item: &'a [String]) -> &'a [String] {
        if self.modules.contains_key(item) { item } else { &item[..item.len() - 1] }
    }
}

impl Module {
    fn add_use(&mut self, prefix: &[String], tree: &UseTree) {
        let (item, name) = match tree {
            UseTree::Path(path) => {
                return self.add_use(&joined(prefix, &path.ident.to_string()), &path.tree);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_use(prefix, tree));
            }
            UseTree::Glob(_) => {
                self.paths.insert(prefix.to_vec());
                return self.globs.push(prefix.to_vec());
            }
            UseTree::Name(name) if name.ident == "self" => (&name.ident, prefix.last().cloned()),
            UseTree::Name(name) => (&name.ident, None),
            UseTree::Rename(rename) => (&rename.ident, Some(rename.rename.to_string())),
        };
        let path = joined(prefix, &item.to_string());
        self.paths.insert(path.clone());
        self.imports.insert(name.unwrap_or_else(|| item.to_string()), path);
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        let (attributes, name) = match item {
            Item::Const(it) => (&it.attrs, Some(&it.ident)),
            Item::Enum(it) => (&it.attrs, Some(&it.ident)),
            Item::Fn(it) => (&it.attrs, Some(&it.sig.ident)),
            Item::Impl(it) => (&it.attrs, None),
            Item::Mod(it) => (&it.attrs, Some(&it.ident)),
            Item::Static(it) => (&it.attrs, Some(&it.ident)),
            Item::Struct(it) => (&it.attrs, Some(&it.ident)),
            Item::Trait(it) => (&it.attrs, Some(&it.ident)),
            Item::Type(it) => (&it.attrs, Some(&it.ident)),
            Item::Use(it) => (&it.attrs, None),
            _ => return,
        };
        if attributes.iter().any(is_for_tests_or_docs) {
            return;
        }
        self.items.extend(name.map(ToString::to_string));
        match item {
            Item::Use(it) => self.add_use(&[], &it.tree),
            Item::Mod(it) if it.content.is_none() => self.children.push(it.ident.to_string()),
            Item::Impl(it) if let (None, Type::Path(own)) = (&it.trait_, &*it.self_ty) => {
                self.implemented.insert(segments(&own.path));
            }
            _ => {}
        }
        visit::visit_item(self, item);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        // A lone word is a variable, or an item that is defined or imported here.
        if path.segments.len() > 1 {
            self.paths.insert(segments(path));
        }
        visit::visit_path(self, path);
    }

    /// `pub(in module)` uses nothing of that module.
    fn visit_visibility(&mut self, _: &syn::Visibility) {}
}

fn is_for_tests_or_docs(attribute: &Attribute) -> bool {
    let condition = attribute.parse_args::<syn::Ident>();
    attribute.path().is_ident("cfg") && condition.is_ok_and(|it| it == "test" || it == "doc")
}

fn segments(path: &syn::Path) -> Name {
    path.segments.iter().map(|segment| segment.ident.to_string()).collect()
}

fn joined(prefix: &[String], last: &str) -> Name {
    [prefix, &[last.to_owned()]].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source(files: &[(&str, &str)]) -> Source {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("a")).unwrap();
        for (name, text) in files {
            fs::write(folder.path().join(name), text).unwrap();
        }
        Source::read(folder.path().join("lib.rs"))
    }

    #[test]
    fn a_circle_is_found_however_it_is_written() {
        for (text, is_circular) in [
            ("use crate::a::A;", true),
            ("use super::{a::{self as other}};", true),
            ("use crate::Renamed;", true),
            ("use crate::a::*;", true),
            ("fn f() { crate::a::A::new(); }", true),
            ("use std::fmt; fn f(a: u8) -> u8 { a }", false),
            ("#[cfg(test)] mod tests { use crate::a::A; }", false),
        ] {
            let source = source(&[
                ("lib.rs", "mod a; mod b; pub use a::A as Renamed;"),
                ("a.rs", "mod child; pub struct A; use self::child::C;"),
                ("a/child.rs", "use super::A; pub struct C(crate::b::B);"),
                ("b.rs", &format!("pub struct B; {text}")),
            ]);
            assert_eq!(source.import_cycles().len(), if is_circular { 2 } else { 0 }, "{text}");
        }
    }

    #[test]
    fn a_type_s_files_are_counted_under_any_name() {
        let source = source(&[
            ("lib.rs", "mod a; mod b; mod c; struct T; impl T {} impl T {}"),
            ("a.rs", "use crate::T as U; impl U {}"),
            ("b.rs", "impl super::T {}"),
            ("c.rs", "struct T; impl T {} impl Clone for crate::T {}"),
        ]);
        assert_eq!(source.scattered_types(2), [r#"T in {"", "a", "b"}"#]);
        assert_eq!(source.scattered_types(3), [""; 0]);
    }
}
