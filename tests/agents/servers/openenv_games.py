"""Three OpenEnv servers made with the official package, each under a path of its own."""

import time
from typing import Any

from fastapi import FastAPI
from fastmcp import FastMCP
from listening import serve
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Say(Action):
    message: str


class Heard(Observation):
    text: str


class Counting(Environment):
    """Pays the row's `level` for the second turn. It allows one session, as servers do by default."""

    state = State()

    def reset(self, seed: int | None = None, level: int = 0) -> Heard:
        self.level, self.turns = level, 0
        return Heard(text=f"Level {level}.", metadata={"answer": "secret"})

    def step(self, action: Say) -> Heard:
        if action.message == "raise":
            raise ValueError("not now")
        if action.message == "hang":
            time.sleep(3)
        self.turns += 1
        done = self.turns == 2
        return Heard(text=f"Turn {self.turns}.", done=done, reward=self.level if done else None)


class Move(Action):
    """Moves on the grid."""

    x: int
    y: int


class Position(Observation):
    x: int
    y: int


class Grid(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, **kwargs: Any) -> Position:
        return Position(x=0, y=0)

    def step(self, action: Move) -> Position:
        return Position(x=action.x, y=action.y, done=action.x == 2, reward=action.x == 2)


class Shouting(MCPEnvironment):
    state = State()

    def __init__(self) -> None:
        tools = FastMCP("shouting")

        @tools.tool
        def shout(text: str) -> str:
            """Shouts."""
            return text.upper()

        super().__init__(tools)

    def reset(self, **kwargs: Any) -> Observation:
        return Observation(metadata={"task": "Shout."})

    def _step_impl(self, action: Action, **kwargs: Any) -> Observation:
        raise NotImplementedError


app = FastAPI()
app.mount("/text", create_app(Counting, Say, Heard))
app.mount("/grid", create_app(Grid, Move, Position, max_concurrent_envs=4))
app.mount("/tools", create_app(Shouting, CallToolAction, CallToolObservation))
serve(app)
