//! The reasons to distrust an accuracy.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Doubt {
    NothingToTry,
    Useless,
    /// It holds a count of rows, as the next one does.
    OutOfQueries(u64),
    Undecided(u64),
    Unconverged,
    FewerAttacks,
    Transferred,
    StepSizeForAttack,
}

impl Doubt {
    /// Its mark, its name, and what it means.
    pub fn words(self) -> [&'static str; 3] {
        match self {
            Doubt::NothingToTry => ["#", "nothing to try", "the attack had no candidate for most of its rows"],
            Doubt::Useless => [
                "!",
                "useless",
                "its clean accuracy is not clearly above the commonest label's; `results --long` has its numbers",
            ],
            Doubt::OutOfQueries(_) => ["*", "out of queries", "so many rows count as right because the budget ran out"],
            Doubt::Undecided(_) => ["?", "undecided", "so many rows had too many texts to try, and count as wrong"],
            Doubt::Unconverged => ["§", "unconverged", "the trigger search was still improving; give it more `epochs`"],
            Doubt::FewerAttacks => ["¶", "fewer attacks", "some attack did not meet this row, or had nothing to try"],
            Doubt::Transferred => ["†", "transferred", "the attack was not made for this prefix"],
            Doubt::StepSizeForAttack => ["‡", "step size per attack", "it was chosen knowing the attack"],
        }
    }

    pub fn rows(self) -> Option<u64> {
        if let Doubt::OutOfQueries(rows) | Doubt::Undecided(rows) = self { Some(rows) } else { None }
    }

    /// Such as `12 out of queries`.
    pub fn name(self) -> String {
        self.rows().map_or(String::new(), |rows| format!("{rows} ")) + self.words()[1]
    }

    /// Whether the accuracy then says nothing of robustness.
    pub fn voids(self) -> bool {
        matches!(self, Doubt::NothingToTry | Doubt::Useless)
    }
}
