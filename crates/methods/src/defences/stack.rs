//! A prefix behind its defences, as it is planned and as it runs.

use super::{Acts, AnyDefence, Part};
use crate::planning::setting::Split;
use crate::prelude::*;
use crate::scorer::{Distinct, Echo, tuner::Tuner};
use prefixlab_core::tuning::{Collection, Tuning};
use prefixlab_models::{ModelFacts, Tokenizer};

/// The rows that are asked twice, to find out whether a program answers at random.
const PROBED_ROWS: usize = 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stack {
    pub victim: VictimInput,
    /// In the order in which a text meets them.
    pub defences: Vec<AnyDefence>,
}

impl From<VictimInput> for Stack {
    fn from(victim: VictimInput) -> Stack {
        Stack { victim, defences: Vec::new() }
    }
}

impl Stack {
    pub fn runs_a_program(&self) -> bool {
        self.defences.iter().any(|defence| defence.runs_a_program())
    }

    /// With it, a row's answer depends on the others in its batch.
    pub fn tuning(&self) -> Option<(Tuning, Collection)> {
        self.defences.iter().find_map(|defence| match defence.acts() {
            Acts::OnBatches(tuning, collection, _) => Some((tuning, collection)),
            _ => None,
        })
    }

    /// Whether anything stands between a text and the prefix, tuned or not.
    pub fn has_layers(&self) -> bool {
        self.defences.len() > usize::from(self.tuning().is_some())
    }

    /// Of a job that puts rows to it, or with `searches` many texts for each.
    pub fn outline(&self, kind: &'static str, version: u32, searches: bool) -> Outline<'_> {
        let version = version + self.defences.iter().map(|defence| defence.version()).sum::<u32>();
        let workload =
            Some(Workload::Scoring { searches, tuning: self.tuning().map(|(tuning, it)| (tuning, it.blocks.0)) });
        Outline { kind, version, reaches_outside: self.runs_a_program(), workload }
    }

    /// Of classifying one row.
    pub fn cost(&self, model: &ModelFacts, split: &Split) -> f64 {
        let views = self.defences.iter().map(|it| if let Acts::OnScores(views) = it.acts() { views } else { 1.0 });
        match self.tuning() {
            Some((tuning, collection)) => cost::robust_tuning(model, split, 1, &collection, &tuning),
            None => views.product::<f64>() * cost::scoring(model, split, 1),
        }
    }

    /// `victim` is the stack's own, loaded.
    pub fn load<'a>(&'a self, cx: &'a Context, victim: &'a Victim) -> Result<Defended<'a>> {
        let mut defended = Defended { victim, layers: Vec::new(), tuner: None, runs_a_program: self.runs_a_program() };
        for part in self.defences.iter().map(|defence| defence.load(cx, victim)).flatten_ok() {
            match part? {
                Part::Layer(layer) => defended.layers.push(layer),
                Part::Tuner(tuner) => defended.tuner = Some(tuner),
            }
        }
        Ok(defended)
    }
}

pub struct Defended<'a> {
    pub victim: &'a Victim<'a>,
    layers: Vec<Box<dyn Layer + 'a>>,
    /// `None` also where its step size is 0.
    pub tuner: Option<Tuner<'a>>,
    runs_a_program: bool,
}

impl Defended<'_> {
    pub fn does_nothing(&self) -> bool {
        self.layers.is_empty() && self.tuner.is_none()
    }

    /// Its layers, in front of another scorer.
    pub fn around<'s>(&'s self, inner: &'s dyn Scorer) -> impl Scorer + 's {
        Wrapped { layers: &self.layers, inner, tokenizer: self.victim.tokenizer }
    }

    /// The rows as its layers hand them on.
    pub fn rewrite(&self, rows: &[Scored], progress: Progress) -> Result<Vec<Query>> {
        let queries = rows.iter().map(Query::of).collect_vec();
        if self.layers.is_empty() {
            return Ok(queries);
        }
        let answers = self.around(&Echo).score(queries, progress)?;
        Ok(rows
            .iter()
            .zip(answers)
            .map(|(row, it)| Query { row: row.example.row, texts: it.texts, ..Query::default() })
            .collect())
    }

    /// Whether it gives some of these rows another answer when it is asked again.
    pub fn is_random(&self, rows: &[Scored], progress: Progress) -> Result<bool> {
        let some = rows.iter().filter(|_| self.runs_a_program).take(PROBED_ROWS).map(Query::of).collect_vec();
        let ask = || self.around(self.victim).score(some.clone(), progress);
        Ok(ask()?.iter().zip(ask()?).any(|(first, second)| first.probabilities != second.probabilities))
    }

    /// A layer can bring text from past the cut into view, so behind one an attack gets the whole of each text.
    pub fn pool<'p>(&self, rows: &'p [Scored], target: Target<'p>) -> Result<Pool<'p>> {
        let text = |row: &'p Scored| match self.layers[..] {
            [] => self.victim.read_part(&row.example.text, row),
            _ => Ok(&row.example.text[..]),
        };
        Ok(Pool::new(rows, rows.iter().map(text).try_collect()?, target))
    }

    /// Notes, for each text that a search has changed, what became of it on its way to the model.
    pub fn trace(&self, rows: &mut [Scored], progress: Progress) -> Result<()> {
        let mut changed = rows.iter_mut().filter(|row| row.text() != row.example.text).collect_vec();
        let queries = changed.iter().map(|row| Query::of(row)).collect_vec();
        if self.layers.is_empty() {
            changed.iter_mut().zip(self.victim.encode_all(&queries)?).for_each(|(row, input)| row.cut |= input.cut);
            return Ok(());
        }
        for (row, answer) in changed.into_iter().zip(self.around(self.victim).score(queries, progress)?) {
            Answer { probabilities: std::mem::take(&mut row.probabilities), ..answer }.put(row);
        }
        Ok(())
    }
}

impl Scorer for Defended<'_> {
    fn score(&self, queries: Vec<Query>, progress: Progress) -> Result<Vec<Answer>> {
        self.around(self.tuner.as_ref().map_or(self.victim as &dyn Scorer, |tuner| tuner)).score(queries, progress)
    }
}

struct Wrapped<'a> {
    layers: &'a [Box<dyn Layer + 'a>],
    inner: &'a dyn Scorer,
    tokenizer: &'a Tokenizer,
}

impl Scorer for Wrapped<'_> {
    fn score(&self, mut queries: Vec<Query>, progress: Progress) -> Result<Vec<Answer>> {
        let Some((first, layers)) = self.layers.split_first() else { return self.inner.score(queries, progress) };
        queries.iter_mut().try_for_each(|query| query.spell_trigger(self.tokenizer))?;
        match layers {
            [] if !self.depends_on_row() => first.score(queries, &Distinct(self.inner), progress),
            _ => first.score(queries, &Wrapped { layers, ..*self }, progress),
        }
    }

    fn depends_on_row(&self) -> bool {
        self.inner.depends_on_row()
    }
}

/// A stack on its way through planning.
#[derive(Clone)]
pub struct Setup {
    pub stack: Stack,
    /// The rows that its prefix trains on, if the task has any.
    pub train: Option<Artifact<Vec<Example>>>,
    /// Whether its layers give texts a language of their own. Otherwise they aim at the text as it was.
    pub recodes: bool,
    /// The job that collects its manifold, and the others that it runs once.
    pub collection: Option<String>,
    pub jobs: Vec<String>,
}

impl Setup {
    pub fn train(&self, site: &Site) -> Result<Artifact<Vec<Example>>> {
        self.train.clone().map_or_else(|| Ok(site.setting.data.train()?.whole.clone()), Ok)
    }

    /// Some rows in the language that the prefix is to read.
    pub fn recoded(
        &self,
        site: &mut Site,
        rows: Artifact<Vec<Example>>,
        which: &str,
    ) -> Result<Artifact<Vec<Example>>> {
        if !self.recodes {
            return Ok(rows);
        }
        let defences = self.stack.defences.iter().filter(|it| matches!(it.acts(), Acts::OnTexts)).cloned().collect();
        let job = Transform { stack: Stack { victim: site.victim.clone(), defences }, rows };
        Ok(site.add_once("transform", which, job, 0.0)?.output(Output::named("rows")))
    }
}

/// Puts rows through a stack's layers.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Transform {
    stack: Stack,
    rows: Artifact<Vec<Example>>,
}

impl Job for Transform {
    fn outline(&self) -> Outline<'_> {
        self.stack.outline("prepare", 1, false)
    }

    fn run(&self, cx: &Context) -> Result<()> {
        let (victim, rows) = (cx.worker.victim(&self.stack.victim)?, cx.read(&self.rows)?);
        let rows = rows.into_iter().map(Scored::from).collect_vec();
        let texts = self.stack.load(cx, &victim)?.rewrite(&rows, &|share| cx.worker.advance(share))?;
        let rewritten = |(row, Query { texts: mut others, .. }): (Scored, _)| Example {
            text: others.remove(0),
            others,
            ..row.example
        };
        cx.write(Output::named("rows"), &rows.into_iter().zip(texts).map(rewritten).collect_vec());
        Ok(())
    }
}
