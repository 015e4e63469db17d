//! A lab's results, for people: each table is made once, as a [`sheet::Sheet`], and printed in any [`format`].

pub mod attacks;
pub mod format;
pub mod selection;
pub mod sheet;
