//! The languages that Whisper knows, by their codes and their English names.

use penstock_protocol::Token;

const NAMES: &str = "\
    af=afrikaans, am=amharic, ar=arabic, as=assamese, az=azerbaijani, ba=bashkir, be=belarusian, bg=bulgarian, \
    bn=bengali, bo=tibetan, br=breton, bs=bosnian, ca=catalan, cs=czech, cy=welsh, da=danish, de=german, el=greek, \
    en=english, es=spanish, et=estonian, eu=basque, fa=persian, fi=finnish, fo=faroese, fr=french, gl=galician, \
    gu=gujarati, ha=hausa, haw=hawaiian, he=hebrew, hi=hindi, hr=croatian, ht=haitian creole, hu=hungarian, \
    hy=armenian, id=indonesian, is=icelandic, it=italian, ja=japanese, jw=javanese, ka=georgian, kk=kazakh, \
    km=khmer, kn=kannada, ko=korean, la=latin, lb=luxembourgish, ln=lingala, lo=lao, lt=lithuanian, lv=latvian, \
    mg=malagasy, mi=maori, mk=macedonian, ml=malayalam, mn=mongolian, mr=marathi, ms=malay, mt=maltese, my=myanmar, \
    ne=nepali, nl=dutch, nn=nynorsk, no=norwegian, oc=occitan, pa=punjabi, pl=polish, ps=pashto, pt=portuguese, \
    ro=romanian, ru=russian, sa=sanskrit, sd=sindhi, si=sinhala, sk=slovak, sl=slovenian, sn=shona, so=somali, \
    sq=albanian, sr=serbian, su=sundanese, sv=swedish, sw=swahili, ta=tamil, te=telugu, tg=tajik, th=thai, \
    tk=turkmen, tl=tagalog, tr=turkish, tt=tatar, uk=ukrainian, ur=urdu, uz=uzbek, vi=vietnamese, yi=yiddish, \
    yo=yoruba, yue=cantonese, zh=chinese";
const OTHER_NAMES: &str = "\
    ca=valencian, es=castilian, ht=haitian, lb=letzeburgesch, my=burmese, nl=flemish, pa=panjabi, ps=pushto, \
    ro=moldavian, ro=moldovan, si=sinhalese, zh=mandarin";
/// These are written without spaces between words.
const UNSPACED: [&str; 6] = ["ja", "lo", "my", "th", "yue", "zh"];

#[derive(Clone, Debug)]
pub struct Language {
    pub code: String,
    /// An English-only model has none.
    pub(crate) token: Option<Token>,
}

fn pairs(list: &'static str) -> impl Iterator<Item = (&'static str, &'static str)> {
    list.split(", ").filter_map(|pair| pair.split_once('='))
}

pub(super) fn codes() -> impl Iterator<Item = &'static str> {
    pairs(NAMES).map(|(code, _)| code)
}

/// Finds a language by its code, its name, its token's text, or a locale such as `pt-BR`.
pub(super) fn find<'a>(languages: &'a [Language], given: &str) -> Option<&'a Language> {
    let given = given.trim().trim_start_matches("<|").trim_end_matches("|>").to_lowercase();
    let named = pairs(NAMES).chain(pairs(OTHER_NAMES)).find(|(_, name)| *name == given).map(|(code, _)| code);
    let mut codes = [Some(&given[..]), named, given.split(['-', '_']).next()].into_iter().flatten();
    codes.find_map(|code| languages.iter().find(|language| language.code.eq_ignore_ascii_case(code)))
}

impl Language {
    /// A language that a fine-tune has added goes by its code.
    pub fn name(&self) -> &str {
        pairs(NAMES).find(|(code, _)| *code == self.code).map_or(&self.code, |(_, name)| name)
    }

    pub(crate) fn has_spaces(&self) -> bool {
        !UNSPACED.contains(&&*self.code)
    }
}
