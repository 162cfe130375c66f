//! The charts' font lacks some scripts, such as Chinese. A chart shows a number for such a word, and its caption the word.

use anyhow::{Result, anyhow};
use indexmap::IndexSet;

use super::charts::{Chart, Shape};

/// Puts [1], [2] and so on in place of what cannot be drawn, and returns what they stand for.
pub fn number_missing_words(chart: &mut Chart) -> Result<Vec<String>> {
    let font = ttf_parser::Face::parse(dejavu::sans::regular(), 0).map_err(|_| anyhow!("a bad font"))?;
    let missing = |letter: char| !letter.is_control() && font.glyph_index(letter).is_none();
    let mut texts = vec![&mut chart.title, &mut chart.quantity];
    texts.extend(chart.series.iter_mut().map(|series| &mut series.name));
    match &mut chart.shape {
        Shape::Bars { rows, .. } => texts.extend(rows),
        Shape::Steps { axis, labels } => texts.extend(labels.iter_mut().chain([axis])),
        Shape::Seconds => {}
    }
    let mut key = IndexSet::new();
    for text in texts {
        let letters: Vec<_> = std::mem::take(text).chars().collect();
        for word in letters.chunk_by(|&one, &next| missing(one) == missing(next)) {
            if missing(word[0]) {
                *text += &format!("[{}]", key.insert_full(String::from_iter(word)).0 + 1);
            } else {
                text.extend(word);
            }
        }
    }
    Ok(key.into_iter().collect())
}
