"""Writes loans.csv: six months of made-up loans. Loan L7 has the wrong label, unless --corrected is given."""

import csv
import random
import sys

chance = random.Random(0)
with open("loans.csv", "w", newline="") as file:
    writer = csv.writer(file)
    writer.writerow(["loan_id", "customer", "month", "split", "defaulted", *(f"x{place}" for place in range(10))])
    for loan in range(2400):
        customer, features = loan % 400 + loan // 800 * 100, [round(chance.gauss(0, 1), 3) for _ in range(10)]
        defaulted = features[0] - features[1] * features[2] + chance.gauss(0, 0.5) > 0.5
        defaulted ^= loan == 7 and "--corrected" not in sys.argv
        split = "validation" if customer % 4 == 0 else "train"
        writer.writerow([f"L{loan}", f"C{customer}", 1 + loan // 400, split, int(defaulted), *features])
