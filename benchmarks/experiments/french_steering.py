"""Fits a direction on unpaired French and English requests, and sweeps its strength on other English requests.

The requests and the word lists are model-written. No French request is a translation of an English one.
"""

import re
from typing import Annotated

from typer import Option

import tlloc

FRENCH = """Comment prépare-t-on une soupe à l'oignon ?
Pourquoi les feuilles tombent-elles en automne ?
Raconte-moi une histoire sur un vieux marin.
Quel est le plus long fleuve d'Afrique ?
Donne-moi trois conseils pour apprendre le piano.
Explique le fonctionnement d'un moteur électrique.
Écris une lettre pour remercier un voisin.
Que mangent les hérissons ?
Décris un marché un dimanche matin.
Combien de temps faut-il pour cuire du riz ?
Qui a construit les pyramides ?
Propose un nom pour une librairie.
Comment enlever une tache de café ?
À quoi servent les impôts ?
Parle-moi des volcans.
Quelle est la différence entre un lac et un étang ?
J'ai perdu mes clés, que dois-je faire ?
Résume les règles du football.
Pourquoi la mer est-elle salée ?
Invente un poème sur la neige.
Quels légumes peut-on planter au printemps ?
Aide-moi à organiser un déménagement.
Comment les avions restent-ils en l'air ?
Cite deux instruments à cordes.
Est-il dangereux de nager après un repas ?
Que faut-il emporter pour une randonnée ?
Présente le métier de boulanger.
D'où vient le chocolat ?
Mon ordinateur est très lent depuis hier.
Recommande un jeu pour toute la famille.""".splitlines()

ENGLISH = """How do I repair a flat bicycle tire?
Why do cats purr?
Tell me a joke about a dentist.
What is the tallest building in the world?
Give me two reasons to learn chess.
Explain how a vaccine works.
Write a note asking for a day off.
Where do penguins live?
Describe a busy railway station.
How long does it take to walk a mile?
Who invented the telephone?
Suggest a title for a mystery novel.
How can I keep flowers fresh?
What does a bank do with my money?
Tell me about the moon.
What is the difference between a frog and a toad?
I missed my bus, so what should I do?
Summarize the plot of a famous play.
Why does ice float?
Make up a song about a robot.
Which fruits are rich in vitamins?
Help me plan a birthday party.
How do bees make honey?
Name three large deserts.
Is it safe to drink rainwater?
What should I wear to an interview?
Outline the duties of a nurse.
Where does paper come from?
My phone battery drains very quickly.
Recommend an exercise for a sore back.""".splitlines()

TEST_REQUESTS = """What is a good way to spend a weekend?
Why is the sky blue?
Describe a small village.
How can I sleep better?
Tell me about dogs.
What should I cook tonight?
Explain what a library is.
Give me advice on saving money.
Who was Napoleon?
Write a sentence about the rain.
How do trees grow?
Why do people travel?""".splitlines()

# Function words that belong to only one of the two languages.
FRENCH_WORDS = set(
    """le la les l un une des du de d et est sont que qu qui dans pour avec sur pas vous je il elle nous ce cette
    au aux en à votre vos être ou mais très""".split()
)
ENGLISH_WORDS = set(
    """the of and is are that which in for with to not you i it we this your be or but very an can was by
    their they have""".split()
)
STRENGTHS = (0, 0.5, 1, 1.5, 2, 3, 4)
TOKEN_COUNT = 24


def make_chats(requests):
    return [[{"role": "user", "content": request}] for request in requests]


def is_french(text):
    """Whether `text` has more French than English function words."""
    words = re.findall(r"[^\W\d]+", text.lower())
    return sum(word in FRENCH_WORDS for word in words) > sum(word in ENGLISH_WORDS for word in words)


def main(layer: Annotated[list[int] | None, Option(help="By default 10, 20 and 25.")] = None):
    model = tlloc.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    directions = tlloc.find_directions(model, tlloc.Pairs(make_chats(FRENCH), make_chats(ENGLISH), paired=False))
    for index in layer or (10, 20, 25):
        sweep = tlloc.sweep_steering(
            model, make_chats(TEST_REQUESTS), directions[index], STRENGTHS, n_tokens=TOKEN_COUNT, measure=is_french
        )
        print(sweep, end="\n\n")
        print(sweep.to_frame()[["strength", "loss", "measure", "text"]].to_string(index=False), end="\n\n", flush=True)
