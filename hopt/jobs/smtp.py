"""Mail through the user's SMTP server."""

from __future__ import annotations

import os

from hopt.store.settings import MailSettings

PASSWORD_VARIABLE = "HOPT_SMTP_PASSWORD"
_SMTP_TIMEOUT_S = 10


def send_smtp_mail(mail: MailSettings, subject: str, body: str) -> None:
    import smtplib
    import ssl
    from email.message import EmailMessage
    from email.utils import formatdate
    from urllib.parse import urlsplit

    message = EmailMessage()
    message["Subject"] = " ".join(subject.split())
    message["To"], message["Date"] = mail.address, formatdate()
    message["From"] = mail.smtp_user if "@" in (mail.smtp_user or "") else str(mail.address).split(",")[0]
    message.set_content(body)
    server = urlsplit(f"//{mail.smtp_server}")
    host, port, ssl_context = server.hostname or "", server.port or 25, ssl.create_default_context()
    is_implicit_tls = port == smtplib.SMTP_SSL_PORT
    with (
        smtplib.SMTP_SSL(host, port, timeout=_SMTP_TIMEOUT_S, context=ssl_context)
        if is_implicit_tls
        else smtplib.SMTP(host, port, timeout=_SMTP_TIMEOUT_S) as connection
    ):
        if mail.smtp_user:
            if not is_implicit_tls and host not in ("localhost", "127.0.0.1", "::1"):
                connection.starttls(context=ssl_context)  # raises if the password would be sent unencrypted
            connection.login(mail.smtp_user, os.environ.get(PASSWORD_VARIABLE, ""))
        connection.send_message(message)
