//! `list-api FILE.json` prints a crate's public API, one promise to a line.
//!
//! A line stands by itself, so that a break always removes one and an addition never does.
//! `public-api` writes the signatures. This leaves out what changes with the compiler or with the
//! private modules, and adds what an addition could break.

use std::collections::{HashMap, HashSet};
use std::io::{self, Write};
use std::{env, fs};

use anyhow::{Context, Result};
use public_api::{PublicApi, PublicItem};
use rustdoc_types::{
    Attribute, Crate, GenericBound, GenericParamDef, GenericParamDefKind, Id, Impl, Item, ItemEnum,
    StructKind, Trait, Type, VariantKind,
};

/// The others that rustdoc lists are unstable, and come and go.
const AUTO_TRAITS: [&str; 5] = ["Send", "Sync", "Unpin", "UnwindSafe", "RefUnwindSafe"];
/// `Drop` is a private matter, and the others are unstable traits that `derive` implements.
const NO_PROMISE: [&str; 3] = ["Drop", "StructuralPartialEq", "TrivialClone"];

fn main() -> Result<()> {
    let file = env::args_os().nth(1).context("usage: list-api FILE.json")?;
    let mut krate: Crate = serde_json::from_slice(&fs::read(file)?).context(
        "this compiler's rustdoc JSON is of another format; see docs/install.md for those that work",
    )?;
    shorten_paths(&mut krate);
    let api = render(&krate)?;
    let listing = Listing {
        krate: &krate,
        public: api.items().map(|item| (item.id(), item)).collect(),
    };
    let mut seen: HashSet<String> = HashSet::new();
    let mut output = io::stdout().lock();
    let lines = |item: &PublicItem| listing.line(item).into_iter().chain(listing.defaults(item));
    for line in api.items().flat_map(lines) {
        if seen.insert(line.clone()) {
            writeln!(output, "{line}")?;
        }
    }
    Ok(())
}

/// Rustdoc names an item by where it is defined, which is often a private module.
///
/// `public-api` finds the public names of the crate's own items, so these paths show only for other
/// crates' items, and for those that users cannot name.
fn shorten_paths(krate: &mut Crate) {
    for summary in krate.paths.values_mut() {
        let [home, modules @ .., name] = &summary.path[..] else {
            continue;
        };
        let short: Vec<&str> = match (home.as_str(), modules.first()) {
            _ if summary.crate_id == 0 => vec!["_", name],
            ("core" | "alloc" | "std", Some(module)) => vec!["std", module, name],
            _ => vec![home, name],
        };
        summary.path = short.into_iter().map(String::from).collect();
    }
}

fn render(krate: &Crate) -> Result<PublicApi> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, serde_json::to_vec(krate)?)?;
    let builder = public_api::Builder::from_rustdoc_json(file.path());
    Ok(builder.omit_blanket_impls(true).build()?)
}

struct Listing<'a> {
    krate: &'a Crate,
    public: HashMap<Id, &'a PublicItem>,
}

impl Listing<'_> {
    fn line(&self, public: &PublicItem) -> Option<String> {
        let item = self.item(public.id());
        let parent = public.parent_id().map(|id| (id, &self.item(id).inner));
        match (&item.inner, parent) {
            (ItemEnum::Impl(block), _) => is_promise(block).then(|| public.to_string()),
            (member, Some((id, ItemEnum::Impl(block)))) => {
                let is_listed = match block.trait_ {
                    Some(_) => is_promise(block) && !matches!(member, ItemEnum::Function(_)),
                    None => true,
                };
                // The block's bounds are as much a part of a signature as its own.
                let has_context = block.trait_.is_some() || !block.generics.params.is_empty();
                is_listed.then(|| match has_context {
                    true => format!("{public} in {}", self.public[&id]),
                    false => public.to_string(),
                })
            }
            _ => Some(match self.closed_set(item) {
                Some(members) => format!("{public} {{ {} }}", members.join(", ")),
                None => public.to_string(),
            }),
        }
    }

    /// The defaults of generic parameters, which `public-api` does not write.
    fn defaults(&self, public: &PublicItem) -> Vec<String> {
        let generics = match &self.item(public.id()).inner {
            ItemEnum::Enum(inner) => &inner.generics,
            ItemEnum::Struct(inner) => &inner.generics,
            ItemEnum::Trait(inner) => &inner.generics,
            ItemEnum::TypeAlias(inner) => &inner.generics,
            _ => return Vec::new(),
        };
        let line = |parameter: &GenericParamDef| {
            let default = match &parameter.kind {
                GenericParamDefKind::Const { default, .. } => default.clone()?,
                GenericParamDefKind::Type { default, .. } => match default.as_ref()? {
                    Type::ResolvedPath(named) => last_segment(&named.path).to_owned(),
                    Type::Tuple(members) if members.is_empty() => "()".to_owned(),
                    Type::Generic(name) | Type::Primitive(name) => name.clone(),
                    _ => "a compound type".to_owned(),
                },
                GenericParamDefKind::Lifetime { .. } => return None,
            };
            Some(format!(
                "{public}: {} defaults to {default}",
                parameter.name
            ))
        };
        generics.params.iter().filter_map(line).collect()
    }

    /// The members that users must name in full: in a match, a literal or an `impl`.
    fn closed_set(&self, item: &Item) -> Option<Vec<&str>> {
        let members: Vec<Id> = match &item.inner {
            _ if item.attrs.contains(&Attribute::NonExhaustive) => return None,
            ItemEnum::Enum(inner) => inner.variants.clone(),
            ItemEnum::Struct(inner) => match &inner.kind {
                StructKind::Unit => Vec::new(),
                StructKind::Plain {
                    fields,
                    has_stripped_fields: false,
                } => fields.clone(),
                _ => return None,
            },
            ItemEnum::Variant(inner) => match &inner.kind {
                VariantKind::Struct { fields, .. } => fields.clone(),
                _ => return None,
            },
            ItemEnum::Trait(inner) if !self.is_sealed(inner) => {
                let members = inner.items.iter().copied();
                members.filter(|&id| is_required(self.item(id))).collect()
            }
            _ => return None,
        };
        let names = members.into_iter().map(|id| self.item(id).name.as_deref());
        let mut names: Vec<&str> = names.flatten().collect();
        names.sort_unstable();
        Some(names)
    }

    fn is_sealed(&self, subject: &Trait) -> bool {
        subject.bounds.iter().any(|bound| {
            let GenericBound::TraitBound { trait_, .. } = bound else {
                return false;
            };
            let home = self.krate.paths.get(&trait_.id);
            if !self.public.contains_key(&trait_.id) {
                return home.is_none_or(|home| home.crate_id == 0);
            }
            matches!(&self.item(trait_.id).inner, ItemEnum::Trait(above) if self.is_sealed(above))
        })
    }

    fn item(&self, id: Id) -> &Item {
        &self.krate.index[&id]
    }
}

/// Whether a stable program can rely on it. To gain an auto trait is an addition.
fn is_promise(block: &Impl) -> bool {
    let Some(implemented) = &block.trait_ else {
        return false;
    };
    let name = last_segment(&implemented.path);
    match block.is_synthetic {
        true => !block.is_negative && AUTO_TRAITS.contains(&name),
        false => !NO_PROMISE.contains(&name),
    }
}

fn last_segment(path: &str) -> &str {
    path.rsplit_once("::").map_or(path, |(_, name)| name)
}

fn is_required(member: &Item) -> bool {
    match &member.inner {
        ItemEnum::Function(function) => !function.has_body,
        ItemEnum::AssocConst { value, .. } => value.is_none(),
        _ => true,
    }
}
