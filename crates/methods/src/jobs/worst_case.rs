//! For each row that every cell has: its first wrong prediction, or else its clean one.

use crate::prelude::*;
use crate::verdicts::verdict;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorstCase {
    pub labels: Vec<String>,
    /// The clean rows come first.
    pub cells: Vec<ScoredShards>,
}

impl Job for WorstCase {
    fn outline(&self) -> Outline<'_> {
        Outline { kind: "evaluate", version: 1, reaches_outside: false, workload: None }
    }

    fn run(&self, cx: &Context) -> Result<()> {
        let by_row = cx.read_all(&self.cells.concat())?.into_iter().into_group_map_by(|row| row.example.row);
        for (_, all) in by_row.into_iter().filter(|(_, all)| all.len() == self.cells.len()).sorted_by_key(|it| it.0) {
            let worst = all.iter().find(|row| !row.is_correct()).unwrap_or(&all[0]);
            cx.records.borrow_mut().predictions.push(verdict(worst, &self.labels)?);
        }
        Ok(())
    }
}
