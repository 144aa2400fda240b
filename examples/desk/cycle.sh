#!/bin/sh -e
# Six monthly fits and ten tickets. Run it in a copy of this folder; it needs the `config` extra.
python make_loans.py
python main.py fit -c config.yaml
python main.py fit -c config.yaml --data.month 2 --ckpt_path amnesia/current.ckpt
amnesia forget amnesia --groups-file tickets/february.csv --record-unknown --yes
python main.py validate -c config.yaml --data.month 2 --ckpt_path amnesia/current.ckpt
python main.py fit -c config.yaml --data.month 3 --ckpt_path amnesia/current.ckpt

# A wrong label: forget the row, correct it, and let it in again.
amnesia forget amnesia L7 --note "wrong label" --yes
python make_loans.py --corrected
amnesia readmit amnesia L7

python main.py fit -c config.yaml --data.month 4 --ckpt_path amnesia/current.ckpt
amnesia forget amnesia --groups-file tickets/april.csv --record-unknown --yes
python main.py fit -c config.yaml --data.month 5 --ckpt_path amnesia/current.ckpt
amnesia forget amnesia --group C12 --ticket T-107 --received 2026-05-20 --record-unknown --yes
python main.py fit -c config.yaml --data.month 6 --ckpt_path amnesia/current.ckpt
amnesia forget amnesia --groups-file tickets/june.csv --method rewind --yes
amnesia forget amnesia --group C7 --ticket T-110 --received 2026-06-28 --yes
python main.py test -c config.yaml --data.month 6 --ckpt_path amnesia/current.ckpt
python main.py predict -c config.yaml --data.month 6 --ckpt_path amnesia/current.ckpt

amnesia deleted amnesia --remove
amnesia certificate amnesia --group C1 --out certificates/C1.html
amnesia certificate amnesia --group C8 --out certificates/C8.html
amnesia certificate amnesia --group C501 --out certificates/C501.html
amnesia certificate amnesia --group C999 --out certificates/C999.html
amnesia verify amnesia
# Exit code 6: ten people's rows are too few for the verdict "consistent with never seen".
amnesia audit amnesia --out audit.html || test $? = 6
