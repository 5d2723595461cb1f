//! Adds to a record's chat the images that its field under --image-key names.

use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use penstock_records::{Record, quoted_list};
use serde_json::{Value, json};

#[derive(Clone)]
pub struct ImageField {
    key: String,
    /// What a relative path starts from.
    folder: PathBuf,
}

impl ImageField {
    pub fn new(key: &str, input: &Path) -> Self {
        Self { key: key.into(), folder: input.parent().unwrap_or(Path::new("")).into() }
    }

    /// Puts the record's images before the text of the user's last message. No file may have over `most_bytes`.
    pub async fn attach(&self, record: &Record, messages: &mut [Value], most_bytes: usize) -> Result<(), String> {
        let (names, field) = (self.names(record)?, self.clone());
        if names.is_empty() {
            return Ok(());
        }
        let read = move || names.into_iter().map(|name| field.url(name, most_bytes)).collect::<Result<Vec<_>, _>>();
        let urls = tokio::task::spawn_blocking(read).await.map_err(|error| error.to_string())??;
        let message = messages.iter_mut().rfind(|message| message["role"] == "user");
        let content = &mut message.ok_or("the chat has no message of the user for the images")?["content"];
        let own = match content.take() {
            Value::Array(parts) => parts,
            Value::Null => Vec::new(),
            text => vec![json!({"type": "text", "text": text})],
        };
        *content = urls.into_iter().map(|url| json!({"type": "image_url", "image_url": url})).chain(own).collect();
        Ok(())
    }

    /// The field has one name or a list of them. A table holds a list as JSON in a cell.
    fn names(&self, record: &Record) -> Result<Vec<String>, String> {
        let key = || quoted_list([&self.key]);
        let value = record.get(&self.key).ok_or_else(|| format!("the record does not have the key {}", key()))?;
        match serde_json::from_str::<Option<String>>(value.get()).map(Option::unwrap_or_default) {
            Ok(name) if name.trim().is_empty() => Ok(Vec::new()),
            Ok(name) => Ok(serde_json::from_str(&name).unwrap_or_else(|_| vec![name.trim().into()])),
            Err(_) => {
                serde_json::from_str(value.get()).map_err(|_| format!("{} must be a path or a list of paths", key()))
            }
        }
    }

    fn url(&self, name: String, most_bytes: usize) -> Result<String, String> {
        if ["data:", "http://", "https://"].iter().any(|scheme| name.starts_with(scheme)) {
            return Ok(name);
        }
        let path = self.folder.join(name.strip_prefix("file://").unwrap_or(&name));
        let unreadable =
            |why: &dyn std::fmt::Display| format!("cannot read {:.300}: {why}", path.display().to_string());
        let found = path.metadata().map_err(|error| unreadable(&error))?;
        // A pipe or a device might never end.
        if !found.is_file() {
            return Err(unreadable(&"it is not a file"));
        } else if found.len() > most_bytes as u64 {
            return Err(unreadable(&format_args!("it has more than {most_bytes} bytes (--max-image-bytes)")));
        }
        let bytes = std::fs::read(&path).map_err(|error| unreadable(&error))?;
        Ok(format!("data:;base64,{}", BASE64_STANDARD.encode(bytes)))
    }
}
