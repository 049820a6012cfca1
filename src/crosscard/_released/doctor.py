"""Where the released names of `crosscard.doctor` are today. This package's docstring describes the tables."""

NAMES: dict[str, dict[str, str]] = {"crosscard.doctor.prober": {"Seat": "crosscard.doctor.prober:Site"}}

KEYWORDS: dict[str, dict[str, dict[str, str]]] = {
    "crosscard.doctor.prober": {"Prober.each": {"seats": "sites"}, "Prober.group": {"seats": "sites"}}
}
