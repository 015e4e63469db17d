//! Every job that a worker can run. One that only a single method plans stands in that method's file.

pub mod attack;
pub mod evaluate;
pub mod explain;
pub mod select;
pub mod train;
pub mod worst_case;

use crate::attacks::{rewrite::candidates, uat::search};
use crate::defences::{
    self, augmentation, encodings, fixed_robust_prefix, robust_prefix, step_size, verify, word_list,
};
use crate::job::Job;

list! { AnyJob: Job, tag = "job";
    "train" => train::Train,
    "time" => train::Time,
    "select" => select::Select,
    "evaluate" => evaluate::Evaluate,
    "attack" => attack::AttackRows,
    "worst-case" => worst_case::WorstCase,
    "explain" => explain::Explain,
    "find-trigger" => search::FindTrigger,
    "write-candidates" => candidates::WriteCandidates,
    "collect" => robust_prefix::Collect,
    "choose-step" => step_size::ChooseStep,
    "tune-once" => fixed_robust_prefix::TuneOnce,
    "count-words" => word_list::CountWords,
    "cluster-words" => encodings::ClusterWords,
    "transform" => defences::Transform,
    "attack-training-rows" => augmentation::AttackTrainingRows,
    "augment" => augmentation::Augment,
    "certify" => verify::Certify,
}
