//! The commands that print tables. CSV and JSON give a view's rows with their conditions; the other formats are for people.

use crate::arguments::{CostOptions, ResultsOptions};
use crate::output::{print, say};
use anyhow::Result;
use itertools::Itertools;
use prefixlab_coordinator::reader::LabLocation;
use prefixlab_core::note;
use prefixlab_report::format::{self, Format, harmless};
use prefixlab_report::grid::{self, Grid};
use prefixlab_report::score::Metric;
use prefixlab_report::{
    attacks, compare::compare, controls, cost, lists, selection::Selection, sheet::Sheet, warnings,
};
use std::io::IsTerminal;

pub async fn results(place: &LabLocation, options: ResultsOptions) -> Result<()> {
    let (selection, format) = (options.chosen.selection(place).await?, options.format);
    let for_programs = format.is_for_programs();
    if let Some((a, b)) = options.compare.into_iter().collect_tuple() {
        let comparison = compare(&selection, [a, b]).await?;
        comparison
            .changes
            .iter()
            .filter(|_| for_programs)
            .for_each(|change| note!("changed: {}", harmless(change, &[])));
        print(if for_programs { comparison.numbers() } else { comparison.sheet() }, format)
    } else if options.examples {
        examples(&selection, options.limit as usize, format).await
    } else if options.attacks && for_programs {
        print(lists::view(&selection, "all_attack_measures").await?, format)
    } else if options.attacks {
        print(attacks::measures(&selection).await?, format)
    } else if options.controls && for_programs {
        print(controls::numbers(&selection).await?, format)
    } else if options.controls {
        print_all([controls::sheet(&selection).await?], format, "No defence has `controls = true`.")
    } else if options.per_class && for_programs {
        print(lists::view(&selection, "all_classes").await?, format)
    } else if options.per_class {
        print(lists::classes(&selection).await?, format)
    } else if options.grid && for_programs {
        print(grid::numbers(&Grid::all(&selection).await?, options.metric), format)
    } else if options.long || for_programs {
        warnings::of_unfinished(&selection).await?.iter().for_each(|warning| note!("{warning}"));
        print(
            if for_programs { lists::view(&selection, "all_results").await? } else { lists::long(&selection).await? },
            format,
        )
    } else {
        print_all(
            Grid::all(&selection).await?.iter().map(|grid| grid.sheet(options.metric)),
            format,
            "No sweep has results yet.",
        )
    }
}

async fn examples(selection: &Selection<'_>, limit: usize, format: Format) -> Result<()> {
    let successes = attacks::successes(selection, limit).await?;
    let in_colour = std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    match format {
        Format::Csv | Format::Json => print(successes, format),
        Format::Table if !successes.rows.is_empty() => {
            say(&format::blocks(&attacks::examples(successes), 2, in_colour))
        }
        _ => print_all([attacks::examples(successes)], format, "No attack has succeeded."),
    }
}

pub async fn cost(place: &LabLocation, options: CostOptions) -> Result<()> {
    let (selection, format, target) = (options.chosen.selection(place).await?, options.format, options.target);
    match (format.is_for_programs(), options.defences) {
        (true, false) => print(cost::training_numbers(&selection, target).await?, format),
        (true, true) => print(cost::defence_numbers(&selection).await?, format),
        (false, only_defences) => {
            let training = if only_defences { Sheet::default() } else { cost::training(&selection, target).await? };
            print_all([training, cost::defences(&selection).await?], format, "No training or defence has finished.")
        }
    }
}

/// What a sweep ends with: its tables, and what its jobs warned of.
pub async fn summary(place: &LabLocation, sweep: &str) -> Result<()> {
    let selection = Selection::of(place, sweep);
    let others = [
        attacks::measures(&selection).await?,
        attacks::triggers(&selection).await?,
        attacks::rejections(&selection).await?,
        controls::sheet(&selection).await?,
        cost::training(&selection, None).await?,
        cost::defences(&selection).await?,
    ];
    print_all(
        Grid::all(&selection).await?.iter().map(|grid| grid.sheet(Metric::Accuracy)).chain(others),
        Format::Table,
        "",
    )?;
    warnings::of(&selection).await?.iter().for_each(|warning| note!("warning: {}", harmless(warning, &[])));
    Ok(())
}

/// Those that have rows.
fn print_all(sheets: impl IntoIterator<Item = Sheet>, format: Format, if_none: &str) -> Result<()> {
    let texts: Vec<_> = sheets
        .into_iter()
        .filter(|sheet| !sheet.rows.is_empty())
        .map(|sheet| format::render(&sheet, format))
        .try_collect()?;
    if texts.is_empty() {
        note!("{if_none}");
        return Ok(());
    }
    say(&texts.join("\n\n"))
}
