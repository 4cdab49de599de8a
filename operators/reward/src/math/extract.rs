//! Finds the final answer in a text, in time linear in its length.

use regex::Regex;

use crate::text::conclusion;

/// The answer that a reply marks as final, else its last number.
pub(super) fn from_reply(response: &str) -> &str {
    offered(response).unwrap_or_else(|| conclusion(response).trim())
}

/// The same, or `None` if it has neither.
pub(crate) fn offered(response: &str) -> Option<&str> {
    let text = conclusion(response).trim();
    marked(text).or_else(|| last_number(text))
}

/// The answer that a worked solution marks as final, else the whole text.
pub(super) fn from_reference(reference: &str) -> &str {
    let text = conclusion(reference).trim();
    marked(text).unwrap_or(text)
}

fn marked(text: &str) -> Option<&str> {
    last_box(text)
        .or_else(|| labelled(text, regex!(r"####+")))
        .or_else(|| stated(text))
        .or_else(|| labelled(text, regex!(r"(?m)^[ \t]*A:")))
}

/// The last box that is closed and not empty. An empty one echoes the prompt.
pub(crate) fn last_box(text: &str) -> Option<&str> {
    let mut open = Vec::new();
    let mut last: Option<(usize, &str)> = None;
    let marks = regex!(r"\\(?:boxed|fbox|framebox)\s*\{|\\boxed +[^\s${}]+|\\[\\{}]|[{}]");
    for mark in marks.find_iter(text) {
        let found = match mark.as_str() {
            r"\\" | r"\{" | r"\}" => None,
            "}" => open.pop().flatten().map(|start| (start, &text[start..mark.start()])),
            opening if opening.ends_with('{') => {
                open.push((opening != "{").then_some(mark.end()));
                None
            }
            unbraced => unbraced.strip_prefix(r"\boxed").map(|rest| (mark.start(), rest)),
        };
        // Of nested boxes, the inner one starts later.
        last = last.max(found.filter(|(_, inside)| !inside.trim().is_empty()));
    }
    last.map(|(_, inside)| inside)
}

/// What follows the last `label`, unless that is a Markdown heading or the start of a solution.
fn labelled<'a>(text: &'a str, label: &Regex) -> Option<&'a str> {
    let rest = text[label.find_iter(text).last()?.end()..].trim_start();
    let (line, below) = rest.split_once('\n').unwrap_or((rest, ""));
    let is_prose = has_words(line) && (!below.is_empty() || regex!(r"\. +\w").is_match(line));
    (!line.is_empty() && !is_prose).then_some(line)
}

/// The clause after the last "the answer is" or "Answer:".
fn stated(text: &str) -> Option<&str> {
    let remark = regex!(r"^(?:(?:in)?correct|right|wrong|valid|reasonable|consistent|indeed corr)");
    let rest = regex!(r"(?i)answer\**(?: is(?-u:\b)|:)[\s:*]*")
        .find_iter(text)
        .map(|marker| &text[marker.end()..])
        .filter(|rest| !rest.is_empty() && !remark.is_match(rest))
        .last()?;
    let formula_end = formula().find(rest).filter(|f| f.start() == 0).map_or(0, |f| f.end());
    let stop = regex!(
        r"\n|[.!][*\x22]*(?:\s|$)| \([a-zA-Z]{3}|,? (?:as|because|since|so|when|where|which|who) "
    );
    let end = stop.find_at(rest, formula_end).map_or(rest.len(), |stop| stop.start());
    let clause = &rest[..end];
    // "Answer:" also opens a solution, whose first sentence is not its result.
    let opens_solution = has_words(clause)
        && !text[..text.len() - rest.len()].trim_end_matches([' ', '\n', ':', '*']).ends_with("is")
        && number().is_match(&rest[end..]);
    (!opens_solution).then_some(clause)
}

/// The last number, or the formula that it is part of: the 2 in `$\sqrt{2}$` is no answer.
fn last_number(text: &str) -> Option<&str> {
    let last = number().find_iter(text).last()?;
    let mut formulas = formula().find_iter(text);
    if let Some(formula) = formulas.find(|formula| formula.range().contains(&(last.end() - 1))) {
        return Some(formula.as_str());
    }
    if !has_words(text) && !regex!(r"\n|[0-9]\.?\s+[0-9]|<<").is_match(text) {
        return Some(text);
    }
    let is_difference = text[..last.start()].ends_with(|c: char| c.is_alphanumeric() || c == ')');
    Some(if is_difference { last.as_str().trim_start_matches(['-', '−']) } else { last.as_str() })
}

fn has_words(text: &str) -> bool {
    let mut runs = regex!(r"\\begin\{\w+\}|\\end\{\w+\}|\\?\p{L}{2,}").find_iter(text);
    runs.any(|run| !run.as_str().starts_with('\\') && !super::words::is_command(run.as_str()))
}

fn number() -> &'static Regex {
    regex!(
        r"(?x) [-−]? (?:\\?\$)?
        (?: [0-9]* \\[dt]?frac \{[0-9]+\} \{[0-9]+\}
          | [0-9]* (?:\\sqrt|√) (?:\{[0-9]+\}|[0-9]+)
          | (?:[0-9]+\x20)? [0-9]+ / [0-9]+ (?:\.[0-9]+)?
          | (?: [0-9]{1,3} (?:(?:,|\{,\}|,\\!)[0-9]{3})+ (?-u:\b) | [0-9]+ )
            (?:\.[0-9]+)? (?:[eE][-+]?[0-9]+)? (?:\^(?:\{-?[0-9]+\}|-?[0-9]+))*
          | (?:^|\x20) -? \$? \.[0-9]+ )
        (?: \x20? (?:\\?% | percent | thousand | [mb]illion | trillion | π | \\pi) )?"
    )
}

/// Delimited mathematics. Dollar signs must hug their content, or two prices would make a formula.
fn formula() -> &'static Regex {
    // An unclosed opener is given up at the next one; searching on would take quadratic time.
    regex!(
        r"(?sx) \\\( (?:[^\\]|\\[^(])*? \\\)
        | \\\[ (?:[^\\]|\\[^\[])*? \\\]
        | \$\$ .*? \$\$
        | \$ [^\s$] (?:[^$\n]*[^\s$\\=+*/(-])? \$"
    )
}
