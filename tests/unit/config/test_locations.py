import pytest

from eg_proxies.config.parsing.locations import parse_location


@pytest.mark.parametrize(
    ("typed", "location"),
    [
        (' "/data//my saves/" \r\n', "/data/my saves"),
        ("S3://bucket/", "s3://bucket"),
        ("gs://my.bucket//team/Saves/", "gs://my.bucket/team/Saves"),
        ("az://container/saves", "az://container/saves"),
    ],
)
def test_spellings(typed, location):
    assert parse_location(typed) == location


@pytest.mark.parametrize(
    ("typed", "why"),
    [
        ("saves", "not an absolute path"),
        ("~/saves", "not an absolute path"),
        ("s3:/bucket", "not an absolute path"),
        ("https://bucket.example/saves", "neither a folder nor"),
        ("s3://", "names no bucket"),
        ("s3:///saves", "names no bucket"),
        ("s3://key:secret@bucket", "Credentials go in variables"),
        ("s3://bucket/../other", "has a prefix"),
        ("s3://bucket/saves?region=x", "has a prefix"),
        ("/data/\x00", "control character"),
    ],
)
def test_a_mistake_is_named(typed, why):
    with pytest.raises(ValueError, match=why):
        parse_location(typed)
