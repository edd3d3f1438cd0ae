//! A page of the manual, as a forge reads it.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

#[derive(Default)]
pub struct Page {
    /// From the root.
    pub path: PathBuf,
    pub anchors: Vec<String>,
    pub links: Vec<String>,
    /// Each with its language.
    pub blocks: Vec<(String, String)>,
    /// The first cell of each table row, with that of its table's head.
    pub first_cells: Vec<(String, String)>,
}

impl Page {
    /// The README, and then the pages of `docs`.
    pub fn all() -> Vec<Self> {
        let docs = fs::read_dir(root().join("docs")).unwrap();
        let docs = docs.map(|entry| Path::new("docs").join(entry.unwrap().file_name()));
        let docs = docs.filter(|path| path.extension().is_some_and(|it| it == "md"));
        let paths = [PathBuf::from("README.md")].into_iter().chain(docs);
        paths.map(Self::read).collect()
    }

    pub fn read(path: impl Into<PathBuf>) -> Self {
        let mut page = Self {
            path: path.into(),
            ..Self::default()
        };
        let source = fs::read_to_string(root().join(&page.path)).unwrap();
        let (mut text, mut language, mut head) = (String::new(), String::new(), String::new());
        let mut cells = Vec::new();
        for event in Parser::new_ext(&source, Options::ENABLE_TABLES) {
            match event {
                Event::Text(piece) | Event::Code(piece) => text += &piece,
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(dest_url.into_string());
                }
                Event::Start(Tag::Heading { .. } | Tag::TableCell) => text.clear(),
                Event::Start(Tag::CodeBlock(kind)) => {
                    text.clear();
                    language = match kind {
                        CodeBlockKind::Fenced(info) => info.into_string(),
                        CodeBlockKind::Indented => String::new(),
                    };
                }
                Event::End(TagEnd::Heading(_)) => page.add_anchor(&text),
                Event::End(TagEnd::CodeBlock) => page.blocks.push((language.clone(), text.clone())),
                Event::End(TagEnd::TableCell) => cells.push(text.clone()),
                Event::End(TagEnd::TableHead) => head = std::mem::take(&mut cells).swap_remove(0),
                Event::End(TagEnd::TableRow) => {
                    let first = std::mem::take(&mut cells).swap_remove(0);
                    page.first_cells.push((head.clone(), first));
                }
                _ => {}
            }
        }
        page
    }

    /// By GitHub's rule, which numbers a heading that comes again.
    fn add_anchor(&mut self, heading: &str) {
        let mut plain = heading.to_lowercase().replace(' ', "-");
        plain.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
        let numbered = (1..).map(|number| format!("{plain}-{number}"));
        let mut choices = [plain.clone()].into_iter().chain(numbered);
        let anchor = choices.find(|it| !self.anchors.contains(it)).unwrap();
        self.anchors.push(anchor);
    }
}
