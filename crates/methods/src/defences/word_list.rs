//! The words that a defence knows: those of the training rows, and any that the user lists.

use crate::planning::shared_job_name;
use crate::prelude::*;
use crate::text::vocabulary::{Counts, Vocabulary, count_words};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct WordList {
    /// A file with more words to know, one on each line with or without its count.
    words: Option<String>,
    #[schemars(skip)]
    counts: Option<Artifact<Counts>>,
}

impl WordList {
    pub fn prepare(&mut self, site: &mut Site) -> Result<Artifact<Counts>> {
        let listed =
            self.words.take().map(|path| site.file("defence", &path, |_, path| prefixlab_data::word_list::read(path)));
        let (data, listed) = (site.setting.data, site.graph.upload(&listed.transpose()?.unwrap_or_default()));
        let (name, job) = (
            shared_job_name("words", &[data.name, &site.name], ""),
            CountWords { train: data.train()?.whole.clone(), listed },
        );
        Ok(self.counts.insert(site.graph.add_once(name, site.setting, job, 0.0)?.output(counts())).clone())
    }

    pub fn load(&self, cx: &Context) -> Result<Vocabulary> {
        Ok(Vocabulary::new(cx.read(self.counts.as_ref().context("the job lacks its words")?)?))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CountWords {
    train: Artifact<Vec<Example>>,
    listed: Artifact<Counts>,
}

fn counts() -> Output<Counts> {
    Output::named("counts")
}

impl Job for CountWords {
    fn outline(&self) -> Outline<'_> {
        Outline { kind: "prepare", version: 1, reaches_outside: false, workload: None }
    }

    fn run(&self, cx: &Context) -> Result<()> {
        let rows = cx.read(&self.train)?;
        let texts = rows.iter().flat_map(|row| [&row.text].into_iter().chain(&row.others));
        let words = count_words(texts.map(String::as_str), cx.read(&self.listed)?);
        cx.inform(format!("{} words", words.len()));
        cx.write(counts(), &words);
        Ok(())
    }
}
