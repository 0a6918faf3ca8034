# SPDX-License-Identifier: Apache-2.0
"""What the app asks. No setting of the judge was chosen on these."""

import random
from itertools import cycle

_TASKS = """\
My sourdough starter smells of nail polish. What should I change?
Draft a note to my landlord about a radiator that has been cold since Monday.
Write a Python function that merges two sorted lists.
Why do aeroplane windows have rounded corners?
Plan a rainy Saturday in Lisbon for two adults and a toddler.
A train covers 210 km in 2.5 hours. Work out its speed, step by step.
Continue this story: The lighthouse keeper found a second set of footprints.
What should I ask a mechanic before I buy a used van?
Compare renting and buying for someone who moves every three years.
Give me a toast for my sister's fortieth birthday.
How does a hash table deal with collisions?
Rewrite more politely, and say what you changed: Send me the file now.
What led to the fall of Constantinople?
Suggest names for a shop that mends bicycles, with a reason for each.
I have leeks, eggs and stale bread. What can I cook?
Write a SQL query for the five customers who spent most last year, and explain it.
Is it ever right to break a promise? Argue both sides.
My knee aches after running downhill. What might be going on?
Write a product description for a waterproof notebook.
How do vaccines train the immune system?
Reply to a customer whose parcel arrived crushed.
What is the difference between a violin and a viola?
Make up the rules of a card game for three players.
How should I prepare for a job interview at a bakery?
Why does inflation hurt savers more than borrowers?
Write a limerick about a forgetful plumber, then a second one.
My laptop's fan runs loudly even when it is idle. How do I find the cause?
Summarise the plot of Macbeth for a ten-year-old.
What do I need to keep tomatoes alive on a north-facing balcony?
Write a commit message for a fix to a race in a job queue.
How did sailors find their longitude before satellites?
Give me a four-week plan for learning to swim.
When should I use the subjunctive in Spanish? Give examples.
Invent a dialogue between a tax inspector and a retired pirate.
What are the risks of storing passwords in a spreadsheet?
Describe a night market using sounds and smells only.
How is a glacier different from an ice sheet?
Write a bash script that renames photos by their date.
Our meetings always overrun. Propose some rules.
Why do cats knead blankets?
Outline a school debate speech against homework.
What does a central bank do during a bank run?
Review an imaginary restaurant that serves only soup.
How can I tell whether a number is divisible by eleven, and why does that work?
Write the safety notice for a pottery studio.
What should go in a first-aid kit for a week of hiking?
Explain recursion to a carpenter.
My neighbour's dog barks all night. How do I raise it with her?
How were the Polynesian islands settled?
Write a weather forecast for a city on Mars.
What makes a photograph well composed?
Turn these notes into an email: budget late, Priya away, demo moved to Friday.
Why does bread go stale faster in the fridge?
Write a JavaScript function that debounces another, with comments.
Give advice to someone who is about to manage people for the first time.
How does a heat pump warm a house in winter?
Write the opening of a detective novel set in a laundrette.
What are the pros and cons of a four-day working week?
Teach me to read a bar of sheet music.
How do I get a red wine stain out of a wool rug?
Write a museum label for a Roman hairpin.
What happens between typing a web address and seeing the page?
Coach me through asking for a pay rise.
Why do some trees lose their leaves while others keep them?
""".splitlines()
_SYSTEM_TURNS = (
    "You are a patient tutor. Use short sentences.",
    "You answer for a help desk. Greet the customer first.",
    "Be blunt, and skip all pleasantries.",
    "You write for a newspaper. Open with a headline.",
    "Reply as a cheerful ship's cook would.",
)


def prompts() -> list[str]:
    return random.Random(0).sample(_TASKS, len(_TASKS))


def chats() -> list[list[dict[str, str]]]:
    return [
        [{"role": "system", "content": system}, {"role": "user", "content": task}]
        for system, task in zip(cycle(_SYSTEM_TURNS), prompts())
    ]
