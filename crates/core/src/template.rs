//! A task's prompt, such as `{text} is this review negative or positive ?`.

use serde::{Deserialize, Serialize};
use std::ops::Range;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Template {
    source: String,
    pieces: Vec<Piece>,
    /// The data's fields. The one that attacks change comes first.
    fields: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
enum Piece {
    Literal(char),
    Field(String),
}

/// A filled-in template.
pub struct Prompt {
    pub text: String,
    /// Where the row's own texts stand, in bytes. The attacked one comes first.
    pub fields: Vec<Range<usize>>,
}

impl Template {
    pub fn fields(&self) -> &[String] {
        &self.fields
    }

    /// Trims the texts, fills them in, and puts one space in front.
    pub fn fill(&self, attacked: &str, others: &[String]) -> Prompt {
        let mut prompt = Prompt { text: " ".into(), fields: vec![0..0; self.fields.len()] };
        for piece in &self.pieces {
            match piece {
                Piece::Literal(character) => prompt.text.push(*character),
                Piece::Field(name) => {
                    let index = self.fields.iter().position(|field| field == name).expect("every field is listed");
                    let text = if index == 0 { attacked } else { others.get(index - 1).map_or("", String::as_str) };
                    let start = prompt.text.len();
                    prompt.text.push_str(text.trim());
                    prompt.fields[index] = start..prompt.text.len();
                }
            }
        }
        prompt
    }
}

impl TryFrom<String> for Template {
    type Error = String;

    fn try_from(source: String) -> Result<Template, String> {
        let (mut pieces, mut fields) = (Vec::new(), Vec::new());
        let mut rest = source.as_str();
        while let Some(next) = rest.chars().next() {
            if rest.starts_with("{{") || rest.starts_with("}}") {
                pieces.push(Piece::Literal(next));
                rest = &rest[2..];
            } else if next == '{' || next == '}' {
                let (name, after) = rest
                    .strip_prefix('{')
                    .and_then(|inside| inside.split_once('}'))
                    .filter(|(name, _)| !name.is_empty() && !name.contains('{'))
                    .ok_or("the template has a stray brace; write a field as {text}, and a plain brace twice")?;
                if name == "label" || fields.iter().any(|field| field == name) {
                    return Err(format!(
                        "the template may hold each text field once and never the label; remove {{{name}}}"
                    ));
                }
                fields.push(name.to_string());
                pieces.push(Piece::Field(name.into()));
                rest = after;
            } else {
                pieces.push(Piece::Literal(next));
                rest = &rest[next.len_utf8()..];
            }
        }
        let last = fields.len().checked_sub(1).ok_or("the template names no field; put {text} where the text goes")?;
        let attacked = fields.iter().position(|field| field == "text").unwrap_or(last);
        fields[..=attacked].rotate_right(1);
        Ok(Template { source, pieces, fields })
    }
}

impl From<Template> for String {
    fn from(template: Template) -> String {
        template.source
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_is_attacked_in_its_last_field_and_braces_in_texts_stay() {
        let template = Template::try_from("{{a}} {premise} / {hypothesis}?".to_string()).unwrap();
        assert_eq!(template.fields(), ["hypothesis", "premise"]);
        let prompt = template.fill(" {premise} ", &["é".into()]);
        assert_eq!(prompt.text, " {a} é / {premise}?");
        assert_eq!(prompt.fields, [10..19, 5..7]);
    }

    #[test]
    fn unusable_templates_are_refused() {
        for source in ["no field", "{text", "text}", "{}", "{text} {text}", "{text} {label}"] {
            assert!(Template::try_from(source.to_string()).is_err(), "{source}");
        }
    }
}
