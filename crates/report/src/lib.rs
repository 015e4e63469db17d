//! A lab's results, for people.
//!
//! Each table is made once, as a [`sheet::Sheet`], and each of the [`figures`] once, as SVG. The command line prints
//! them in a [`format`], and the [`document`] and the live [`page`] set the same ones in [`html`]. An accuracy
//! travels as a [`score::Score`], so that none of them can show it without its threat, its budget and its doubts.

pub mod attacks;
pub mod cell;
pub mod compare;
pub mod controls;
pub mod cost;
pub mod document;
pub mod doubt;
pub mod explanations;
pub mod figures;
pub mod format;
pub mod grid;
mod html;
pub mod lists;
pub mod page;
pub mod progress;
pub mod score;
pub mod selection;
pub mod sheet;
pub mod variant;
pub mod warnings;

use std::{collections::HashMap, hash::Hash};

/// The groups in the order of their first members.
pub fn grouped<T, K: Hash + Eq>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let (mut places, mut groups) = (HashMap::new(), Vec::<Vec<T>>::new());
    for item in items {
        let place = *places.entry(key(&item)).or_insert(groups.len());
        groups.resize_with(groups.len().max(place + 1), Vec::new);
        groups[place].push(item);
    }
    groups
}
