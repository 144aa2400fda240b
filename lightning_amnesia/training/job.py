from lightning_amnesia.internals.trainers import Data as Data
