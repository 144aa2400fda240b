import pytest

from lightning_amnesia import RequestError
from lightning_amnesia.cli import id_files

NUMBERS = set(range(2000))


def read(tmp_path, text, known=NUMBERS, column=None, **options):
    (tmp_path / "ids").write_bytes(text if isinstance(text, bytes) else text.encode())
    return [key for key, _ in id_files.read_ids(tmp_path / "ids", known, column, **options)]


@pytest.mark.parametrize(
    "text",
    [
        "17\n1234\n",
        "\ufeff17\r\n\r\n 1234 ",
        "17, 1234",
        "id\r17\r1234",
        'Sample_ID,name\n17,Ann\n1234,"Lee, Bob"\n,\n',
        "sep=;\nName;ID;Score\nAnn;17;1,5\nBob;1234;2,5\n",
        "Deletion requests, March\t\n\nname\tsample id\nAnn\t17.0\nBob\t1234.00\n",
        "Sample IDs,\nid,name\n17,Ann\n1234,Bob",
        ",id\n0,17\n1,1234\n",
        "ticket id,sample id\n1,17\n2,1234\n",
        "Row ID\n17\n1234",
        ",17,\n,1234,\n",
        "Requests, March\nBy Ann, HR\nid;name\n17;Lee, Bob\n1234;Lee, Eve",
        'note|id\nok|17\n"two\nlines, ok"|1234',
        "id,2023,1999\n17,1,2\n1234,3,4",
        "id,name\n17,Ann\nid,name\n1234,Bob",
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    assert read(tmp_path, text) == [17, 1234]


def test_string_ids_keep_their_form(tmp_path):
    known = {"007", "Lee, Bob", "id", "a@b.c"}
    assert read(tmp_path, "id\n007\nLee, Bob\n", known) == ["id", "007", "Lee, Bob"]
    assert read(tmp_path, "Requests\nE-Mail;when\na@b.c;today\n", known, "e-mail") == ["a@b.c"]
    assert read(tmp_path, "x,007\ny,a@b.c\n", known, "2") == ["007", "a@b.c"]
    with pytest.raises(RequestError, match="letter case"):
        read(tmp_path, "A@b.c", known)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no ids"),
        ("id\n", "holds no ids"),
        ("1O\n17\n", "line 1.*'1O'"),
        ("17\nid\n18", "line 1 has an id above"),
        ("17,3\n18,4\n", "--column"),
        ("1,234", "thousands"),
        ("id\n1,234\n", "more cells than the header"),
        ("id\n1.234\n", "plain numbers"),
        ("id\n1.2E+3\n", "plain numbers"),
        ("name,id\nAnn,17\nBob,\n", "line 3: the id is missing"),
        ("ticket_id,row\n1,17\n2,42\n", "--column"),
        ('id,note\n17,"urgent\n42,ok\n99,ok', "line 2.*quotation"),
        ('id,note\n17,"urgent\n42,ok\n99,ok"', "line 2.*runs over"),
        ("0\n17\n42", "pandas"),
        ("id,\n17,urgent", "line 2 has more cells"),
        ("17,0", "several columns"),
        ("17;42", "several columns"),
        ("5,Bob\nid,name\n17,Eve", "line 1 has an id above the header"),
        ("id,sample_index\n1,2", "Which is meant"),
        ("id,sample_idx\n1,2", "Which is meant"),
        ("ID,Customer Number\n1,2", "Which is meant"),
        ("id,user_id\n1,2", "Which is meant"),
        ("id,ID\n1,2\n", "several id columns"),
        ("17\n".encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_doubtful_files_are_refused_with_the_cause(tmp_path, text, message):
    with pytest.raises(RequestError, match=message):
        read(tmp_path, text)


def test_a_column_by_number_is_never_taken_for_a_header(tmp_path):
    assert read(tmp_path, "17,Ann\n1,Bob\n42,Eve", column="1") == [17, 1, 42]
    assert read(tmp_path, "id,name\n17,Ann\n1,Bob", column="1") == [17, 1]
    assert read(tmp_path, ",0\n0,17\n1,0\n2,42", column="0") == [17, 0, 42]
    assert read(tmp_path, "0\n0\n17\n0\n42", column="0") == [0, 17, 0, 42]
    assert read(tmp_path, 'id,note\n0,"two\nlines"\n17,') == [0, 17]
    with pytest.raises(RequestError, match="pandas"):
        read(tmp_path, ",0\n0,17\n1,42", column="2")
    with pytest.raises(RequestError, match="pandas"):
        read(tmp_path, "0,1\n17,5\n42,3", column="2")
    with pytest.raises(RequestError, match="wrong column"):
        read(tmp_path, "email,type\np1,customer\np2,staff", {"p1", "p2"}, of_groups=True, allow_unknown=True)


def test_samples_and_groups_are_not_mistaken_for_each_other(tmp_path):
    with pytest.raises(RequestError, match="samples or groups"):
        read(tmp_path, "user_id\n17")
    with pytest.raises(RequestError, match="samples or groups"):
        read(tmp_path, "Sample ID\n17", of_groups=True)
    assert read(tmp_path, "user_id\n17", column="user_id") == [17]
    assert read(tmp_path, "Requests\n\nTicket;User ID\n5;17", of_groups=True) == [17]


def test_unknown_ids_are_neither_skipped_nor_taken_from_another_column(tmp_path):
    people = {"p1", "p2"}
    assert read(tmp_path, "9999\n17", allow_unknown=True) == [9999, 17]
    assert read(tmp_path, "User,type\np9,customer\np2,staff", people, of_groups=True, allow_unknown=True) == [
        "p9",
        "p2",
    ]
    for text in ("email,type\np9,customer\np2,staff", "Users,\nname,email\nAnn,p1"):
        with pytest.raises(RequestError, match=r"line [23].*(wrong column|more cells)"):
            read(tmp_path, text, people, of_groups=True, allow_unknown=True)
    with pytest.raises(RequestError, match="line 1 has an id above the header"):
        read(tmp_path, "17\nid\n18", allow_unknown=True)
    with pytest.raises(RequestError, match="line 3: the id is missing"):
        read(tmp_path, "name,id\nAnn,17\nBob,", allow_unknown=True)


def test_a_column_that_is_absent_or_there_twice(tmp_path):
    with pytest.raises(RequestError, match="no column is headed 'email'"):
        read(tmp_path, "id,name\n17,Ann", column="email")
    with pytest.raises(RequestError, match="Give --column a number"):
        read(tmp_path, "id,ID\n17,42", column="id")
    assert read(tmp_path, "id,ID\n17,42", column="2") == [42]


def test_the_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(id_files, "MAX_BYTES", 4)
    with pytest.raises(RequestError, match="limit"):
        read(tmp_path, "17\n18\n")


@pytest.mark.parametrize(
    "text",
    [
        "Ticket,Date received,Customer,E-mail\nT-1,2026-02-03,ann,a@example.org\n",
        "Requests in February\n\nCUSTOMER;ticket_no.;RECEIVED ON;Date\n ann ; T-1 ;2026-02-03;later\n;;;\n",
        "case id\tuser_id\trequest date\r\nT-1\tann\t2026-02-03\r\n",
    ],
)
def test_a_ticket_and_its_date_stay_with_the_person_and_nothing_else_does(tmp_path, text):
    (tmp_path / "tickets.csv").write_text(text)
    found = id_files.read_ids(tmp_path / "tickets.csv", {"ann"}, of_groups=True)
    assert found == [("ann", {"ticket": "T-1", "received": "2026-02-03"})]
