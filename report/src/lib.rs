//! A lab's results, for people.
//!
//! Each table is made once, as a [`sheet::Sheet`], and each of the [`figures`] once, as SVG. The command line prints
//! them in a [`format`], and the [`document`] and the live [`page`] set the same ones in [`html`].

pub mod attacks;
pub mod compare;
pub mod controls;
pub mod cost;
pub mod document;
pub mod explanations;
pub mod figures;
pub mod format;
pub mod grid;
mod html;
pub mod page;
pub mod progress;
pub mod selection;
pub mod sheet;
pub mod warnings;
