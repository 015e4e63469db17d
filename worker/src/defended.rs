//! A prefix behind its defence: texts in, probabilities out.

use crate::jobs::victim::Victim;
use crate::program::{Running, Supervisor};
use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use prefixlab_attacks::command::Conversation;
use prefixlab_attacks::defences::spellcheck::Corrector;
use prefixlab_attacks::defences::{Vocabulary, encodings, normalise, simplify};
use prefixlab_engine::{Progress, manifold::Manifold, prefix::Prefix, robust::RobustPrefix};
use prefixlab_experiment::guard::{Back, Control, Crops, Front, Guard};
use prefixlab_experiment::job::{FILE, MANIFOLD, STEP_SIZE, WORDS, numbered};
use prefixlab_experiment::rows::Scored;
use prefixlab_models::Encoded;
use serde::Deserialize;
use serde_json::json;
use std::cell::RefCell;

/// Gives an input's bytes by its name.
pub type Inputs<'a> = &'a dyn Fn(&str) -> Result<Vec<u8>>;
/// A program gets so many texts on one line.
const TEXTS_AT_A_TIME: usize = 256;

pub fn vocabulary(guard: &Guard, inputs: Inputs) -> Result<Vocabulary> {
    Ok(Vocabulary::new(if guard.needs_words() { serde_json::from_slice(&inputs(WORDS)?)? } else { Default::default() }))
}

/// A defence's text front ends.
pub struct Fronts<'a>(Vec<Stage<'a>>);

enum Stage<'a> {
    Each(Box<dyn Fn(&str) -> String + 'a>),
    Program(RefCell<Option<Running<'a>>>),
}

impl<'a> Fronts<'a> {
    pub fn start(
        fronts: &[Front],
        vocabulary: &'a Vocabulary,
        inputs: Inputs,
        supervisor: &'a dyn Supervisor,
    ) -> Result<Fronts<'a>> {
        let stage = |(place, front): (usize, &Front)| {
            Ok(Stage::Each(match *front {
                Front::Normalise { look_alikes: false } => Box::new(normalise::without_accents),
                Front::Normalise { look_alikes: true } => Box::new(normalise::without_look_alikes),
                Front::Simplify(rare) => Box::new(move |text| simplify::simplified(text, vocabulary, rare)),
                Front::Spellcheck(backoff) => {
                    let corrector = Corrector::new(vocabulary, backoff);
                    Box::new(move |text| corrector.correct(text))
                }
                Front::Encodings => {
                    let encoder = encodings::Encoder::new(vocabulary);
                    Box::new(move |text| encoder.encode(text))
                }
                Front::Command(ref program) => {
                    let files: Vec<_> =
                        (0..program.files.len()).map(|index| inputs(&numbered(FILE, &[place, index]))).try_collect()?;
                    return Ok(Stage::Program(RefCell::new(Some(Running::start(program, &files, supervisor)?))));
                }
            }))
        };
        fronts.iter().enumerate().map(stage).collect::<Result<_>>().map(Fronts)
    }

    /// Every text of every row goes through, since a defender does not know which was attacked.
    pub fn apply(&self, rows: Vec<Vec<String>>) -> Result<Vec<Vec<String>>> {
        let (width, mut texts) = (rows.first().map_or(1, Vec::len), rows.into_iter().flatten().collect_vec());
        for stage in &self.0 {
            texts = match stage {
                Stage::Each(change) => texts.iter().map(|text| change(text)).collect(),
                Stage::Program(slot) => {
                    let mut program = slot.take().context("the defence's program has ended")?;
                    match texts.chunks(TEXTS_AT_A_TIME).map(|some| exchange(&mut program, some)).flatten_ok().collect()
                    {
                        Ok(changed) => (changed, slot.replace(Some(program))).0,
                        failure => program.finish(failure)?,
                    }
                }
            };
        }
        Ok(texts.chunks(width).map(Vec::from).collect())
    }
}

fn exchange(program: &mut Running, texts: &[String]) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    struct Answer {
        texts: Vec<String>,
    }
    program.made_progress();
    program.say(json!({ "texts": texts }).to_string());
    let line = program.hear()?;
    let answer = serde_json::from_str::<Answer>(&line).ok();
    let answer = answer.with_context(|| {
        format!(r#"the program printed {:?}; each line must be {{"texts": […]}}"#, format!("{line:.200}"))
    })?;
    ensure!(
        answer.texts.len() == texts.len(),
        "the program gave {} texts for {}; give one for each",
        answer.texts.len(),
        texts.len()
    );
    Ok(answer.texts)
}

pub struct Defended<'a> {
    pub victim: &'a Victim<'a>,
    pub guard: &'a Guard,
    pub vocabulary: &'a Vocabulary,
    fronts: Fronts<'a>,
    /// `None` also where its step size is 0.
    pub robust: Option<RobustPrefix<'a>>,
}

impl<'a> Defended<'a> {
    pub fn new(
        victim: &'a Victim,
        guard: &'a Guard,
        vocabulary: &'a Vocabulary,
        inputs: Inputs,
        supervisor: &'a dyn Supervisor,
    ) -> Result<Self> {
        let mut robust = None;
        if let Back::Tuned { tuning, lr, control } = guard.back {
            let lr = lr.map_or_else(|| anyhow::Ok(serde_json::from_slice(&inputs(STEP_SIZE)?)?), Ok)?;
            let mut manifold = Manifold::parse(&inputs(MANIFOLD)?, &victim.loaded.model, victim.loaded.weights())?;
            if let Some(Control::RandomSubspace(seed)) = control {
                manifold = manifold.randomised(seed);
            }
            robust = (lr > 0.0)
                .then(|| RobustPrefix::new(&victim.classifier, &victim.prefix, &manifold, tuning, lr))
                .transpose()?;
            if let (Some(robust), Some(Control::RandomOffset(seed))) = (&mut robust, control) {
                robust.noise_seed = Some(seed);
            }
        }
        Ok(Defended {
            victim,
            guard,
            vocabulary,
            fronts: Fronts::start(&guard.fronts, vocabulary, inputs, supervisor)?,
            robust,
        })
    }

    /// The rows as they stand, attacked or not, as the model gets them. A trigger is tokens, which no front end sees.
    pub fn encode(&self, rows: &[Scored]) -> Result<Vec<Encoded>> {
        let texts = self
            .fronts
            .apply(rows.iter().map(|row| [&[row.text().into()], &row.example.others[..]].concat()).collect())?;
        rows.iter().zip(texts).map(|(row, texts)| self.victim.encode_as(row, &texts[0], &texts[1..])).collect()
    }

    pub fn encode_texts(&self, rows: Vec<Vec<String>>) -> Result<Vec<Encoded>> {
        self.fronts.apply(rows)?.iter().map(|texts| self.victim.encoder.encode(&texts[0], &texts[1..], &[])).collect()
    }

    /// The inputs that are tuned together, by their places: in order of length, or each alone if nothing is tuned.
    pub fn batches(&self, inputs: &[Encoded]) -> Vec<Vec<usize>> {
        let mut order = (0..inputs.len()).sorted_by_key(|&place| inputs[place].ids.len()).collect_vec();
        if let Back::Tuned { control: Some(Control::Shuffled(seed)), .. } = self.guard.back {
            rand::seq::SliceRandom::shuffle(
                &mut order[..],
                &mut prefixlab_experiment::random::stream(seed, "shuffled batches", &[]),
            );
        }
        match self.guard.tuning() {
            Some(tuning) => tuning.batches(order.len()).into_iter().map(|places| order[places].into()).collect(),
            None => order.into_iter().map(|place| vec![place]).collect(),
        }
    }

    /// The probabilities of the inputs in `batches`, in that order.
    pub fn classify(&self, inputs: &[Encoded], batches: &[Vec<usize>], progress: Progress) -> Result<Vec<Vec<f32>>> {
        match &self.robust {
            Some(robust) => {
                let batches = batches.iter().map(|batch| batch.iter().map(|&place| &inputs[place].ids[..]).collect());
                robust.classify(&batches.collect_vec(), None, progress)
            }
            None => self.each_alone(
                &self.victim.prefix,
                &batches.iter().flatten().map(|&place| inputs[place].clone()).collect_vec(),
                progress,
            ),
        }
    }

    /// With no tuning, under any prefix.
    pub fn each_alone(&self, prefix: &Prefix, inputs: &[Encoded], progress: Progress) -> Result<Vec<Vec<f32>>> {
        let Back::Crops(crops) = &self.guard.back else {
            return self.victim.classifier.probabilities(prefix, inputs, progress);
        };
        let views: Vec<_> = inputs.iter().map(|input| self.views(input, crops)).try_collect()?;
        let mut all = self.victim.classifier.probabilities(prefix, &views.concat(), progress)?.into_iter();
        let mean = |views: &Vec<Encoded>| {
            let sum =
                all.by_ref().take(views.len()).reduce(|sum, next| sum.iter().zip(next).map(|(a, b)| a + b).collect());
            sum.into_iter().flatten().map(|p| p / views.len() as f32).collect()
        };
        Ok(views.iter().map(mean).collect())
    }

    /// A trigger counts as text here, as it would to a defender. At least half of the text always stays.
    fn views(&self, input: &Encoded, crops: &Crops) -> Result<Vec<Encoded>> {
        let own =
            (0..input.ids.len()).filter(|place| input.is_text[*place] || input.trigger.contains(place)).collect_vec();
        let first = |count: usize| &own[..count.min(own.len() / 2)];
        if let Some(rare) = crops.if_rarer_than {
            let least = crops.drop.iter().copied().filter(|&count| count > 0).min().unwrap_or(0);
            // One token more completes a word that the crop would cut.
            let ids = own.iter().take(least + 1).map(|&place| input.ids[place]).collect_vec();
            let (start, dropped) = (
                self.victim.loaded.tokenizer.decode(&ids)?,
                self.victim.loaded.tokenizer.decode(&ids[..least.min(ids.len())])?,
            );
            let words = prefixlab_attacks::words::tokens(&start)
                .into_iter()
                .take(prefixlab_attacks::words::tokens(&dropped).len());
            if !words
                .filter(|word| word.contains(char::is_alphabetic))
                .any(|word| self.vocabulary.count(&word.to_lowercase()) < rare)
            {
                return Ok(vec![input.clone()]);
            }
        }
        let view = |&count: &usize| {
            let kept = input.ids.iter().enumerate().filter(|(place, _)| !first(count).contains(place));
            Encoded { ids: kept.map(|(_, &id)| id).collect(), ..input.clone() }
        };
        Ok(crops.drop.iter().map(view).collect())
    }
}
