"""Plan the requests for a server: chats whose ids are known, and replies that the chat template itself rendered."""
