//! Tensors for a model that generates.

use futures::future::try_join_all;
use serde_json::{Map, Value};

use super::prompt::{Generated, Prompt};
use super::signature::{EXTRAS, TEXT};
use super::tensor::{Data, Input, Output};
use crate::error::{Error, require};
use crate::http::check_shared;
use crate::service::Service;

/// The first of `inputs` has the texts. Each other has one row for all of them, or one for each.
pub(super) async fn outputs(
    service: &Service,
    inputs: Vec<Input>,
    parameters: Map<String, Value>,
    wanted: &[&str],
) -> Result<Vec<Output>, Error> {
    let (limits, Input { shape, values: texts, .. }) = (&service.validator.limits, &inputs[0]);
    let (count, most) = (texts.len(), limits.prompts.min(limits.concurrent_requests));
    let rule = format!("1 to {most} texts (--max-client-batch-size)");
    require(TEXT, Some(count), 1..=most, rule)?;
    let prompt = |row: usize| {
        let mut fields = parameters.clone();
        for Input { name, shape, values } in &inputs {
            let is_list = name.ends_with("_words") && (shape.len() < 2 || shape[0] == 1);
            let width = values.len() / count;
            let value = match &values[..] {
                [] => continue,
                [one] => one.clone(),
                all if is_list => all.into(),
                all if all.len() == count => all[row].clone(),
                all if shape.first() == Some(&count) => all[row * width..][..width].into(),
                _ => return Err(Error::invalid(name, format!("must have one row, or {count}: one for each text"))),
            };
            fields.insert(name.clone(), value);
        }
        let text = fields.remove(TEXT);
        if count > 1 {
            check_shared("parameters", &fields)?;
        }
        fields.insert(TEXT.into(), text.unwrap_or_default());
        Prompt::read(service, fields)
    };
    let prompts = (0..count).map(prompt).collect::<Result<Vec<_>, _>>()?;
    let shape = shape.clone();
    drop((inputs, parameters));
    let is_asked = |extra: usize| wanted.contains(&EXTRAS[extra].0) || prompts.iter().any(|it| it.extras[extra]);
    let asked = [true, is_asked(0), is_asked(1), is_asked(2)];

    let all = try_join_all(prompts.into_iter().map(|prompt| prompt.whole(service))).await?;
    let counts = |count: fn(&Generated) -> usize| Data::Counts(all.iter().map(|it| count(it) as u32).collect());
    let data = [
        Data::Texts(all.iter().map(|it| it.text.clone()).collect()),
        Data::Texts(all.iter().map(|it| it.finish_reason.unwrap_or_default().into()).collect()),
        counts(|it| it.input_tokens),
        counts(|it| it.output_tokens),
    ];
    let named = ["text_output"].into_iter().chain(EXTRAS.map(|(name, _)| name)).zip(data).zip(asked);
    Ok(named.filter(|&(_, asked)| asked).map(|((name, data), _)| Output { name, shape: shape.clone(), data }).collect())
}
