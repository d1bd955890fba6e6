"""Seeded JSON schemas as people write them: with notes, vendors' keywords, old drafts and any Unicode."""

import random

DRAFTS = {
    None: "$defs",
    "http://json-schema.org/draft-04/schema#": "definitions",
    "http://json-schema.org/draft-07/schema#": "definitions",
    "https://json-schema.org/draft/2019-09/schema": "$defs",
    "https://json-schema.org/draft/2020-12/schema": "$defs",
}
NOTES = {
    "id": "#note",
    "_format": "table",
    "_comment": ["not", "a", "schema"],
    "title": "A title",
    "default": {"not": {"$ref": "nowhere"}},
    "example": 3,
    "nullable": True,
    "deprecated": False,
    "javaType": "com.example.Thing",
    "propertyOrder": 4,
    "enumNames": ["One", "Two"],
    "options": {"hidden": True, "uniqueItems": True},
    "links": [{"rel": "self", "href": "/things/{id}"}],
    "markdownDescription": "**Bold**",
    "contentMediaType": "text/html",
    "contentEncoding": "base64",
    "x-kubernetes-patch-strategy": "merge",
    "ui:widget": "textarea",
    "@context": None,
    "self": {"vendor": "com.example", "format": "jsonschema"},
}
AWKWARD = (
    '\x00\x07\x08\t\n\x0b\r\x1b\x1f "/\\\x7f\x80\x85\xa0\xff\u0301\u2028\u202e\ud7ff\ufeff\ufffd\uffff\U0010ffff▁🙂'
)
NUMBERS = [0, 1, -1, 7, 100, -250, 0.5, -0.5, 0.05, 1.25, 99.99, 1e-7, 2**31, 2**53 + 1, 2**63 - 1, -(2**63), 1e300]


def random_text(rng, longest=4):
    """Any characters but surrogates, and often the awkward ones."""
    characters = []
    for _ in range(rng.randint(1, longest)):
        anywhere = chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x110000)]))
        characters.append(rng.choice([anywhere, rng.choice(AWKWARD), rng.choice(AWKWARD), chr(rng.randrange(128))]))
    return "".join(characters)


def escaped(text):
    """As a pattern that Python and Rust read alike."""
    return "".join(f"\\x{ord(character):02x}" if character.isascii() else character for character in text)


def random_schema(seed):
    return _Writer(seed).root()


class _Writer:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.draft = self.rng.choice(list(DRAFTS))
        self.is_draft_4 = "draft-04" in str(self.draft)
        self.definitions = {"unused": {"not": {"type": "string"}}}

    def root(self):
        schema = self.noted(self.rng.choice([self.object, self.object, self.array, self.union])(3))
        schema[DRAFTS[self.draft]] = self.definitions
        return schema | ({"$schema": self.draft} if self.draft else {})

    def schema(self, depth):
        makers = [self.string, self.number, self.number, self.constant, self.flag]
        if depth:
            makers += [self.object, self.array, self.union, self.reference, self.intersection]
        return self.noted(self.rng.choice(makers)(depth))

    def noted(self, schema):
        items = [*schema.items(), *self.rng.sample(list(NOTES.items()), self.rng.randint(0, 3))]
        return dict(self.rng.sample(items, len(items)))

    def name(self):
        return random_text(self.rng) if self.rng.random() < 0.1 else self.rng.choice(["a", "b", "id", "type", "not"])

    def flag(self, depth):
        return self.rng.choice([{"type": "boolean"}, {"type": ["null", "boolean"]}, {"type": "null", "contains": {}}])

    def string(self, depth):
        bounds = [
            {"maxLength": 5},
            {"minLength": 2, "maxLength": 4},
            {"pattern": "^[a-f]{2}-[0-9]+$", "maxLength": 6},
            {"pattern": f"^{escaped(random_text(self.rng))}[xy]?$"},
            {"format": self.rng.choice(["date", "date-time", "time", "uuid", "ipv4"])},
            {"format": self.rng.choice(["color", "textarea", "uri-reference"]), "maxLength": 3},
        ]
        return {"type": "string", **self.rng.choice(bounds)}

    def number(self, depth):
        schema = {"type": self.rng.choice(["integer", "number"])}
        for key, bound in zip(("minimum", "maximum"), sorted(self.rng.sample(NUMBERS, 2)), strict=True):
            exclusive = f"exclusive{key.title()}"
            forms = [{}, {key: bound}, {key: bound, exclusive: True} if self.is_draft_4 else {exclusive: bound}]
            schema |= self.rng.choice(forms)
        if self.rng.random() < 0.2:
            schema["format"] = "int32"
        return schema

    def constant(self, depth):
        values = [random_text(self.rng), "red", None, self.rng.choice(NUMBERS[:-4]), [1, "x"], {self.name(): 1.5}]
        if self.is_draft_4 or self.rng.random() < 0.5:
            return {"enum": self.rng.sample(values, 3)}
        return {"const": self.rng.choice(values)}

    def object(self, depth):
        properties = {self.name(): self.schema(depth - 1) for _ in range(self.rng.randint(1, 3))}
        schema = {"type": "object", "properties": properties, "required": list(properties)[: self.rng.randint(1, 3)]}
        more = [
            {},
            {"additionalProperties": False},
            {"additionalProperties": False},
            {"additionalProperties": self.flag(0)},
            {"additionalProperties": False, "patternProperties": {"^x-[a-z]$": self.number(0)}},
        ]
        return schema | self.rng.choice(more)

    def array(self, depth):
        first, rest = [self.schema(depth - 1), self.schema(0)], self.schema(0)
        if self.rng.random() < 0.5:
            return {"type": "array", "items": first[0], "minItems": self.rng.randint(0, 1), "maxItems": 3}
        if DRAFTS[self.draft] == "definitions" or "2019" in str(self.draft):
            schema = {"items": first, "additionalItems": rest}
        else:
            schema = {"prefixItems": first, "items": rest, "additionalItems": True}
        return {"type": "array", "maxItems": 4, "anyOf": [{"minItems": 3}, {"maxItems": 1}], **schema}

    def union(self, depth):
        if self.rng.random() < 0.5:
            return {"anyOf": [self.schema(depth - 1) for _ in range(2)]}
        branches = []
        for tag in ("cat", "dog"):
            properties = {"kind": self.defined({"enum": [tag]}), "value": self.schema(depth - 1)}
            branch = {"type": "object", "properties": properties, "required": ["kind"], "additionalProperties": False}
            branches.append(self.defined(branch))
        return {"oneOf": branches}

    def intersection(self, depth):
        return {"allOf": [self.reference(depth), {"title": "More"}, self.rng.choice([{}, {"maxLength": 40}])]}

    def reference(self, depth):
        return self.defined(self.schema(depth - 1))

    def defined(self, schema):
        name = f"thing {len(self.definitions)}"
        self.definitions[name] = schema
        return self.noted({"$ref": f"#/{DRAFTS[self.draft]}/{name.replace(' ', '%20')}"})
